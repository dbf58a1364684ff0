"""Options of --speculative-config that our drafts take, and vLLM's do not."""

from vllm.v1.worker.gpu.spec_decode.dflash2.config import DFlash2SpeculatorConfig

from inference_patches.hosts.vllm import patching


def install() -> None:
    """Until vLLM lets a DFlash2 have a smaller head, as it lets MTP."""
    options = DFlash2SpeculatorConfig.supported_options | {"draft_lm_head_quantization"}
    patching.replace(DFlash2SpeculatorConfig, "supported_options", options, __name__)
