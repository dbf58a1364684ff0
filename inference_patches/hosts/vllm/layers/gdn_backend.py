"""Describes a batch to our GDN kernels, which read the runner's own buffers without a copy."""

from dataclasses import dataclass
from typing import Any

from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder
from vllm.v1.attention.backends.gdn_attn import GDNAttentionBackend

from inference_patches.ops import gdn_core


@dataclass
class GdnStep:
    batch: gdn_core.Batch


class VoltaGdnBuilder(AttentionMetadataBuilder):
    # No `reorder_batch_threshold`: the kernels take prefills, decodes and drafts in any order.
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> GdnStep:
        common = common_attn_metadata
        sequences = len(common.seq_lens)
        return GdnStep(
            gdn_core.Batch(
                common.query_start_loc[: sequences + 1],
                common.seq_lens,
                common.block_table_tensor[:sequences],
                accepted=None,
                drafts=None,
                slot_tokens=self.kv_cache_spec.block_size,
                longest=common.max_query_len,
            )
        )


class VoltaGdnBackend(GDNAttentionBackend):
    @staticmethod
    def get_builder_cls() -> type[VoltaGdnBuilder]:
        return VoltaGdnBuilder
