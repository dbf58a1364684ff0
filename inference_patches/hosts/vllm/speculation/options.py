"""What --speculative-config means for MTP and DFlash2: our drafters, and their options."""

from typing import Any

from vllm.v1.worker.gpu.spec_decode.dflash2.config import DFlash2SpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.mtp.config import MTPSpeculatorConfig

from inference_patches.hosts.vllm import patching
from inference_patches.plan import depth, speculation

_DRAFTERS = "inference_patches.hosts.vllm.speculation.drafters"


def adaptive_drafter(vllm_config: Any) -> depth.Drafter | None:
    config = vllm_config.speculative_config
    return speculation.adaptive_drafter(vars(config)) if config else None


def _looks_up(config: Any) -> bool:
    """Then vLLM keeps the requests' tokens on the card."""
    return speculation.adaptive_drafter(vars(config.spec_config)) is not None


def _block_tokens(config: Any) -> int:
    """Of a DFlash2's pass, without the drafts that a lookup adds."""
    drafter = speculation.adaptive_drafter(vars(config.spec_config))
    drafts = (drafter and drafter.block) or config.num_speculative_tokens
    return int(drafts + (0 if config.sample_from_anchor else 1))


def install() -> None:
    """Until a plugin can extend a method under its own name, which other code goes by."""
    for config, drafter in ((MTPSpeculatorConfig, "Mtp"), (DFlash2SpeculatorConfig, "DFlash2")):
        ours = {
            "speculator_class": f"{_DRAFTERS}.{drafter}",
            "supported_options": config.supported_options
            | {"draft_lm_head_quantization", "speculator_options"},
            "prefer_dense_token_history": property(_looks_up),
        }
        for name, value in ours.items():
            patching.replace(config, name, value, __name__)
    patching.replace(DFlash2SpeculatorConfig, "num_query_tokens", property(_block_tokens), __name__)
