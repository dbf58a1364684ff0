"""vLLM 0.35.0, whose compiled libraries need CUDA 13 and Turing."""

from typing import TYPE_CHECKING, Any

from inference_patches import envs
from inference_patches.hosts.vllm.releases import Adapter
from inference_patches.releases import V0_35

if TYPE_CHECKING:
    from inference_patches.plan import Plan


class Adapter35(Adapter):
    release = V0_35
    launcher = "vllm.entrypoints.launchers.launcher"
    experts_factory = "FusedMoEFactory"

    def platform(self) -> str | None:
        flags = envs.feature_flags()
        # On a V100 vLLM's own platform would fail to load before `register` could explain.
        if not flags.in_fp16 and (not flags or envs.ANY_DEVICE.is_on()):
            return None
        self.keep_out_what_cannot_load()
        return "inference_patches.hosts.vllm.platform.volta.VoltaPlatform"

    def keep_out_what_cannot_load(self) -> None:
        from inference_patches.hosts.vllm.platform import compiled_ops

        compiled_ops.replace()

    def register(self, flags: envs.FeatureFlags) -> None:
        from inference_patches.hosts.vllm.releases.v0_35 import hooks

        hooks.register(flags)

    def before_load(self, plan: "Plan", vllm_config: Any) -> None:
        from inference_patches.hosts.vllm.releases.v0_35 import hooks

        hooks.before_load(plan, vllm_config)

    def after_load(self, model: Any, plan: "Plan") -> None:
        from inference_patches.hosts.vllm.releases.v0_35 import hooks

        hooks.after_load(model, plan)

    def gdn_layer(self) -> Any:
        from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn

        return qwen_gdn_linear_attn.QwenGatedDeltaNetAttention

    def gdn_kernels(self) -> Any:
        from vllm.third_party.flash_linear_attention import ops

        return ops

    def decoder_layer(self) -> Any:
        from vllm.models.qwen3_5.nvidia.model import Qwen3_5DecoderLayer

        return Qwen3_5DecoderLayer

    def decoder_norm(self) -> Any:
        from vllm.models.qwen3_5.nvidia.model import Qwen3_5RMSNorm

        return Qwen3_5RMSNorm

    def key_check(self) -> Any:
        from vllm.entrypoints.serve.middleware import authenticate

        return authenticate

    def generation_error(self) -> Any:
        from vllm.exceptions import GenerationError

        return GenerationError

    def cpu_lengths(self, attention_metadata: Any) -> Any:
        return attention_metadata.seq_lens_cpu_upper_bound  # exact for a prompt

    def spreads_tokens(self, vllm_config: Any) -> bool:
        parallel = vllm_config.parallel_config
        return bool(parallel.enable_hc_sp or parallel.use_sequence_parallel_moe)
