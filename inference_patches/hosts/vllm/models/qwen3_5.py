"""The GDN layer and its backend, as vLLM 0.35 calls them."""

from typing import Any

import torch
from vllm.model_executor.warmup import kernel_warmup
from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridAttnMetadata

from inference_patches.envs import FeatureFlags
from inference_patches.hosts.vllm import patching
from inference_patches.hosts.vllm.layers import gdn, gdn_backend


class SpeculatingBuilder(gdn_backend.VoltaGdnBuilder):
    """The runner's counts are new tensors in every step, so a graph needs copies of them."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        size = 2, self.vllm_config.scheduler_config.max_num_seqs
        self.counts = torch.empty(size, dtype=torch.int32, device=self.device)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: Any,
        fast_build: bool = False,
        speculation: Any = None,
    ) -> gdn_backend.GdnStep:
        step = super().build(common_prefix_len, common_attn_metadata)
        if self.vllm_config.num_speculative_tokens:
            accepted, drafts = self.counts[:, : len(step.batch.lengths)]
            if getattr(speculation, "num_accepted_tokens", None) is None:
                accepted.fill_(1)
                drafts.fill_(-1)
            else:
                accepted.copy_(speculation.num_accepted_tokens[: len(accepted)])
                drafts.copy_(
                    speculation.num_decode_draft_tokens_cpu[: len(drafts)], non_blocking=True
                )
            step.batch = step.batch._replace(accepted=accepted, drafts=drafts)
        return step


class SpeculatingBackend(gdn_backend.VoltaGdnBackend):
    @staticmethod
    def get_builder_cls() -> type[SpeculatingBuilder]:
        return SpeculatingBuilder


class ReturningGatedDeltaNet(gdn.RoutedGatedDeltaNet):
    backend = SpeculatingBackend

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._fused_gdn_gated_rms_norm = None  # it would bypass the norm's module

    def findings(self) -> dict[str, str | None]:
        found = super().findings()
        if self.beta_scale != 1 or self.use_replayssm:
            found["GDN recurrence"] = "beta is scaled, or ReplaySSM is on"
        return found

    def get_cache_checkpoint_alignment(self) -> Any:
        """Our recurrence leaves a state at the end of a step alone."""
        return None if self.has_our_core else super().get_cache_checkpoint_alignment()

    def forward_cuda(self, hidden_states: torch.Tensor, qkvz_input: Any = None) -> Any:
        return self.run(hidden_states)

    def run_core(self, *tensors: torch.Tensor) -> None:
        self._forward_core(*tensors)


def _with_our_builder(extras: Any, metadata: Any, attn_metadata_builder: Any, num_reqs: int) -> Any:
    if isinstance(attn_metadata_builder, SpeculatingBuilder):
        return {"speculation": metadata}
    return extras(metadata, attn_metadata_builder, num_reqs)


def register(flags: FeatureFlags) -> None:
    gdn.register(ReturningGatedDeltaNet)
    # It expects vLLM's own norm. The kernels that remain compile in the warm-up steps.
    patching.replace(kernel_warmup, "qwen_triton_warmup", lambda *_: None, __name__)
    if flags.attention:
        patching.wrap(MambaHybridAttnMetadata, "get_extra_attn_kwargs")(_with_our_builder)
