"""Describes a batch to our GDN kernels, which read the runner's own buffers without a copy."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder
from vllm.v1.attention.backends.gdn_attn import GDNAttentionBackend
from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridAttnMetadata

from inference_patches.hosts.vllm import patching
from inference_patches.ops import gdn_core


@dataclass
class GdnStep:
    batch: gdn_core.Batch


class _Counts:
    """The runner's are new tensors in every step, so a graph needs copies of them."""

    def __init__(self, sequences: int, device: torch.device) -> None:
        self._buffer = torch.empty((2, sequences), dtype=torch.int32, device=device)
        self._step: Any = None

    def of(self, step: Any, sequences: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The last step's accepted tokens and this one's drafts, for all groups of layers."""
        if step is None or step is not self._step:
            accepted, drafts = self._buffer[:, :sequences]
            self._step, self._copies = step, (accepted, drafts)
            if getattr(step, "num_accepted_tokens", None) is None:
                accepted.fill_(1)
                drafts.fill_(-1)
            else:
                accepted.copy_(step.num_accepted_tokens[:sequences])
                drafts.copy_(step.num_decode_draft_tokens_cpu[:sequences], non_blocking=True)
        return self._copies


_counts = functools.cache(_Counts)


class VoltaGdnBuilder(AttentionMetadataBuilder):
    # No `reorder_batch_threshold`: the kernels take prefills, decodes and drafts in any order.
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        most = self.vllm_config.scheduler_config.max_num_seqs
        self.counts = (
            _counts(most, self.device) if self.vllm_config.num_speculative_tokens else None
        )

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: Any,
        fast_build: bool = False,
        speculation: Any = None,
    ) -> GdnStep:
        common = common_attn_metadata
        sequences = len(common.seq_lens)
        accepted, drafts = self.counts.of(speculation, sequences) if self.counts else (None, None)
        return GdnStep(
            gdn_core.Batch(
                common.query_start_loc[: sequences + 1],
                common.seq_lens,
                common.block_table_tensor[:sequences],
                accepted=accepted,
                drafts=drafts,
                slot_tokens=self.kv_cache_spec.block_size,
                longest=common.max_query_len,
            )
        )


class VoltaGdnBackend(GDNAttentionBackend):
    @staticmethod
    def get_builder_cls() -> type[VoltaGdnBuilder]:
        return VoltaGdnBuilder


def _with_our_builder(extras: Any, metadata: Any, attn_metadata_builder: Any, num_reqs: int) -> Any:
    """Until vLLM hands the counts to any builder, and not to its own classes alone."""
    if isinstance(attn_metadata_builder, VoltaGdnBuilder):
        return {"speculation": metadata}
    return extras(metadata, attn_metadata_builder, num_reqs)


def install() -> None:
    patching.wrap(MambaHybridAttnMetadata, "get_extra_attn_kwargs")(_with_our_builder)
