"""Describes a batch to our GDN kernels, which read the runner's own buffers without a copy."""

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


class VoltaGdnBuilder(AttentionMetadataBuilder):
    # No `reorder_batch_threshold`: the kernels take prefills, decodes and drafts in any order.
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        size = 2, self.vllm_config.scheduler_config.max_num_seqs
        self.counts = torch.empty(size, dtype=torch.int32, device=self.device)

    def _accepted_and_drafts(self, speculation: Any, sequences: int) -> tuple[Any, Any]:
        """The runner's counts are new tensors in every step, so a graph needs copies of them."""
        if not self.vllm_config.num_speculative_tokens:
            return None, None
        accepted, drafts = self.counts[:, :sequences]
        if getattr(speculation, "num_accepted_tokens", None) is None:
            return accepted.fill_(1), drafts.fill_(-1)
        accepted.copy_(speculation.num_accepted_tokens[:sequences])
        drafts.copy_(speculation.num_decode_draft_tokens_cpu[:sequences], non_blocking=True)
        return accepted, drafts

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: Any,
        fast_build: bool = False,
        speculation: Any = None,
    ) -> GdnStep:
        common = common_attn_metadata
        sequences = len(common.seq_lens)
        accepted, drafts = self._accepted_and_drafts(speculation, sequences)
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
