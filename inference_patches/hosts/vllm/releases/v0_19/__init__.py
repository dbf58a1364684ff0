"""vLLM 0.19.1: the last release with kernels for a V100."""

from typing import TYPE_CHECKING, Any

from inference_patches import envs
from inference_patches.hosts.vllm.releases import Adapter
from inference_patches.releases import V0_19

if TYPE_CHECKING:
    from inference_patches.plan import Plan


class Adapter19(Adapter):
    release = V0_19
    launcher = "vllm.entrypoints.launcher"
    experts_factory = "SharedFusedMoE"

    def platform(self) -> str | None:
        import torch
        from vllm.platforms import cuda_platform_plugin

        # NVML lists a card even when CUDA_VISIBLE_DEVICES hides it.
        if not envs.ANY_DEVICE.is_on() or (cuda_platform_plugin() and torch.cuda.device_count()):
            return None
        return "inference_patches.hosts.vllm.platform.cpu.ReferencePlatform"

    def keep_out_what_cannot_load(self) -> None:
        """All its libraries load."""

    def register(self, flags: envs.FeatureFlags) -> None:
        from inference_patches.hosts.vllm.releases.v0_19 import hooks

        hooks.register(flags)

    def before_load(self, plan: "Plan", vllm_config: Any) -> None:
        from inference_patches.hosts.vllm.releases.v0_19 import hooks

        hooks.before_load(plan, vllm_config)

    def after_load(self, model: Any, plan: "Plan") -> None:
        """The shared routes are all that it has."""

    def gdn_layer(self) -> Any:
        from vllm.model_executor.layers.mamba.gdn_linear_attn import GatedDeltaNetAttention

        return GatedDeltaNetAttention

    def gdn_kernels(self) -> Any:
        from vllm.model_executor.layers.fla import ops

        return ops

    def decoder_layer(self) -> Any:
        from vllm.model_executor.models.qwen3_next import Qwen3NextDecoderLayer

        return Qwen3NextDecoderLayer

    def decoder_norm(self) -> Any:
        from vllm.model_executor.layers.layernorm import GemmaRMSNorm

        return GemmaRMSNorm

    def key_check(self) -> Any:
        from vllm.entrypoints.openai import server_utils

        return server_utils

    def generation_error(self) -> Any:
        from vllm.entrypoints.openai.engine.protocol import GenerationError

        return GenerationError

    def cpu_lengths(self, attention_metadata: Any) -> Any:
        return attention_metadata._seq_lens_cpu

    def spreads_tokens(self, vllm_config: Any) -> bool:
        return False
