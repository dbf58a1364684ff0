"""Our attention in the place of vLLM's Triton backend, which keeps what ours cannot take."""

import dataclasses
import inspect
from typing import Any, NamedTuple

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backend import AttentionCGSupport, AttentionType
from vllm.v1.attention.backends import triton_attn
from vllm.v1.kv_cache_layout import KVCacheLayout

from inference_patches.errors import CheckpointError
from inference_patches.hosts.vllm.planning import plan_of
from inference_patches.ops import attention
from inference_patches.plan import Heads, Plan, contracts

_DECODE_QUERIES = 16  # sequences with up to so many share one launch


class Prefill(NamedTuple):
    sequence: int
    tokens: slice
    length: int


class VoltaBuilder(triton_attn.TritonAttentionMetadataBuilder):
    # Prefill's launches follow the lengths, so a graph can hold only decode's kernels.
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        drafts = getattr(self.vllm_config.speculative_config, "num_speculative_tokens", 0)
        self.decode_queries = max(_DECODE_QUERIES, 1 + drafts)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Any:
        common = common_attn_metadata
        metadata = super().build(common_prefix_len, common, fast_build)
        metadata.decode_queries, metadata.prefills = common.max_query_len, []
        metadata.is_causal = common.causal
        if common.max_query_len > self.decode_queries:
            starts = common.query_start_loc_cpu
            counts = starts.diff().tolist()
            known = common.seq_lens_cpu_upper_bound  # exact for a prompt
            lengths = common.seq_lens if known is None else known
            short = (count for count in counts if count <= self.decode_queries)
            metadata.decode_queries = max(short, default=0)
            metadata.prefills = [
                Prefill(at, slice(*starts[at : at + 2].tolist()), length)
                for at, (count, length) in enumerate(zip(counts, lengths.tolist(), strict=False))
                if count > self.decode_queries
            ]
        return metadata

    def build_for_cudagraph_capture(self, common_attn_metadata: Any) -> Any:
        if common_attn_metadata.max_query_len <= self.decode_queries:
            return super().build_for_cudagraph_capture(common_attn_metadata)
        metadata = self.build(0, common_attn_metadata)  # of a short prefill
        metadata.decode_queries, metadata.prefills = common_attn_metadata.max_query_len, []
        return metadata


class VoltaAttention(triton_attn.TritonAttentionImpl):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # vLLM may refuse an FP8 cache that its own kernel could not read.
        call = inspect.signature(super().__init__).bind(*args, **kwargs)
        cache_type = call.arguments["kv_cache_dtype"]
        if cache_type.startswith("fp8"):
            call.arguments["kv_cache_dtype"] = "auto"
        super().__init__(*call.args, **call.kwargs)
        self.kv_cache_dtype = cache_type
        config = get_current_vllm_config()
        self.window = self.sliding_window[0] + 1
        self.heads = self._heads(config.model_config)
        self.refusal = plan_of(config).attention(self.heads).reason
        if self.refusal is None:
            self.supports_quant_query_input = False  # our kernels take FP16 queries

    def _heads(self, model_config: Any) -> Heads:
        oddities = {
            "it is not a causal decoder's": self.attn_type != AttentionType.DECODER,
            "it has ALiBi, sinks or a cap on its logits": (
                self.alibi_slopes is not None or self.sinks is not None or self.logits_soft_cap
            ),
            "image tokens see each other": model_config.is_mm_prefix_lm,
            "its window does not simply slide": (
                getattr(self, "chunk_lookback", -1) >= 0 or getattr(model_config, "rswa_window", 0)
            ),
        }
        sizes = self.head_size, self.num_kv_heads
        return Heads(*sizes, self.kv_cache_dtype, contracts.first(oddities))

    def fused_output_quant_supported(self, quant_key: Any) -> bool:
        return bool(self.refusal and super().fused_output_quant_supported(quant_key))

    def do_kv_cache_update(
        self,
        layer: Any,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        if self.refusal:
            super().do_kv_cache_update(layer, key, value, kv_cache, slot_mapping)
            return
        tokens = min(len(slot_mapping), len(key))  # either may be padded
        attention.write(paged(layer, kv_cache), key[:tokens], value[:tokens], slot_mapping[:tokens])

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Any,
        output: torch.Tensor,
        **scales: Any,
    ) -> Any:
        if self.refusal:
            return super().forward(
                layer, query, key, value, kv_cache, attn_metadata, output, **scales
            )
        if attn_metadata is None:  # vLLM only measures memory
            return output.zero_()
        cache = paged(layer, kv_cache)
        if cache.is_e4m3 and key is not None:  # a layer that shares another's cache has none
            query = attention.with_overflow(query, key, value)
        self.attend(output, query, cache, attn_metadata)
        return output

    def attend(
        self,
        output: torch.Tensor,
        query: torch.Tensor,
        cache: attention.PagedCache,
        step: Any,
        gates: torch.Tensor | None = None,
    ) -> None:
        mask = attention.Mask(self.window, step.is_causal)
        if step.decode_queries:
            sequences = len(step.seq_lens)
            batch = attention.Batch(
                step.query_start_loc[: sequences + 1], step.seq_lens, step.block_table[:sequences]
            )
            attention.decode_into(
                output, query, cache, batch, self.scale, step.decode_queries, gates, mask
            )
        for sequence, tokens, length in step.prefills:
            context = cache, step.block_table[sequence], length
            own_gates = None if gates is None else gates[tokens]
            attention.prefill_into(
                output[tokens], query[tokens], *context, self.scale, own_gates, mask
            )


class VoltaBackend(triton_attn.TritonAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type[VoltaAttention]:
        return VoltaAttention

    @staticmethod
    def get_builder_cls() -> type[VoltaBuilder]:
        return VoltaBuilder

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[Any, ...]:
        """In these, a layer's page is one piece of memory."""
        return tuple(KVCacheLayout[name] for name in ("LBNHC", "LBHNC", "BLNHC", "BLHNC"))


def paged(layer: Any, kv_cache: torch.Tensor) -> attention.PagedCache:
    """vLLM's page is [KV head, token, K and V], and its bytes are ours to arrange."""
    blocks, heads, tokens, both = kv_cache.shape
    row = heads * both // 2
    strides = kv_cache.stride(0), tokens * row, row, both // 2, 1
    pages = kv_cache.as_strided((blocks, 2, tokens, heads, both // 2), strides)
    return attention.PagedCache(pages, layer._k_scale.data.view(-1), layer._v_scale.data.view(-1))


def _check_scales(layer: Any) -> None:
    for part in "kv":
        scales = getattr(layer, f"_{part}_scale")
        if not (scales.isfinite() & (scales > 0)).all():
            raise CheckpointError(
                f"{layer.layer_name}.{part}_scale is not a positive number. Use --kv-cache-dtype "
                "auto, or quantise the checkpoint again."
            )


def route(layer: Attention, plan: Plan) -> None:
    """Once the weights are loaded."""
    if isinstance(layer.impl, VoltaAttention):
        taken = plan.attention(layer.impl.heads)
    else:  # on a newer card, vLLM may have chosen another backend by itself
        engine = dataclasses.replace(plan.engine, attention_backend=layer.attn_backend.get_name())
        heads = Heads(layer.head_size, layer.num_kv_heads, layer.kv_cache_dtype, oddity="not ours")
        taken = Plan(plan.model, engine).attention(heads)
    if taken.is_ours:
        attention.prepare(layer._k_scale.device)
        if layer.impl.kv_cache_dtype.startswith("fp8"):
            _check_scales(layer)
    layer.routes_taken = {"attention": taken}
