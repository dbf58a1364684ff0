"""Causal attention over vLLM's paged cache, in FP32, one request at a time."""

import itertools
from typing import Any

import torch
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
)

from inference_patches.errors import SetupError


class ReferenceBuilder(AttentionMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:  # abstract in the base class
        super().__init__(*args, **kwargs)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> CommonAttentionMetadata:
        return common_attn_metadata


class ReferenceAttention(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        **extras: Any,
    ) -> None:
        variants = (alibi_slopes, sliding_window, logits_soft_cap, kv_sharing_target_layer_name)
        if any(variants) or extras.get("sinks") is not None or attn_type != AttentionType.DECODER:
            raise SetupError("The CPU reference has plain causal attention only: use a GPU.")
        self.scale = scale

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: CommonAttentionMetadata | None,
        output: torch.Tensor,
        **output_scales: Any,
    ) -> torch.Tensor:
        if attn_metadata is None:  # a warm-up run
            return output.zero_()
        block_size = kv_cache.shape[2]
        slots = attn_metadata.slot_mapping[: attn_metadata.num_actual_tokens]
        new = torch.stack((key, value), dim=1)[: len(slots)]
        kv_cache[slots // block_size, :, slots % block_size] = new

        bounds = itertools.pairwise(attn_metadata.query_start_loc.tolist())
        for request, (start, stop) in enumerate(bounds):
            positions = torch.arange(int(attn_metadata.seq_lens[request]))
            blocks = attn_metadata.block_table_tensor[request, positions // block_size]
            keys, values = kv_cache[blocks, :, positions % block_size].float().permute(1, 2, 0, 3)
            output[start:stop] = torch.nn.functional.scaled_dot_product_attention(
                query[start:stop].float().transpose(0, 1),
                keys,
                values,
                attn_mask=positions <= positions[start - stop :, None],
                scale=self.scale,
                enable_gqa=True,
            ).transpose(0, 1)
        return output


class ReferenceBackend(AttentionBackend):
    accept_output_buffer = True

    @staticmethod
    def get_name() -> str:
        return "CPU_ATTN"

    @staticmethod
    def get_impl_cls() -> type[ReferenceAttention]:
        return ReferenceAttention

    @staticmethod
    def get_builder_cls() -> type[ReferenceBuilder]:
        return ReferenceBuilder

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int, block_size: int, num_kv_heads: int, head_size: int, **options: Any
    ) -> tuple[int, ...]:
        return num_blocks, 2, block_size, num_kv_heads, head_size
