"""Flash-Next's attention in FP16, in the place of vLLM's, which insists on BF16."""

from typing import Any

import torch
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.layers.layernorm import GemmaRMSNorm
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.models.qwen3_next import Qwen3NextAttention
from vllm.model_executor.models.qwen3_vl import mrope_positions_factor
from vllm.models.qwen4_exp.common.qsa_indexer import QSACompressedKeyCache, QSARawKeyCache

from inference_patches.errors import SetupError
from inference_patches.hosts.vllm.layers.attention import paged
from inference_patches.hosts.vllm.layers.decoder import contract, mixers
from inference_patches.hosts.vllm.layers.linear import is_packed, packed_weight
from inference_patches.ops import gdn_projection, rotary, sparse_attention
from inference_patches.ops.sparse_attention import HEADS, RING_WIDTH, SIZE, SPAN, Rows, Tokens
from inference_patches.plan import Route


class Indexer(torch.nn.Module):
    """Its weights, and two caches whose blocks and slots vLLM manages."""

    def __init__(self, vllm_config: Any, config: Any, quant_config: Any, prefix: str) -> None:
        super().__init__()
        self.index_qk_proj = ReplicatedLinear(
            config.hidden_size,
            (HEADS + 1) * SIZE,
            bias=False,
            quant_config=quant_config,
            prefix=f"{prefix}.index_qk_proj",
        )
        self.q_layernorm = GemmaRMSNorm(SIZE, eps=config.rms_norm_eps)
        self.k_layernorm = GemmaRMSNorm(SIZE, eps=config.rms_norm_eps)
        shared = {"dtype": torch.float16, "compress_ratio": SPAN, "vllm_config": vllm_config}
        shared["cache_config"] = vllm_config.cache_config
        self.ring = QSARawKeyCache(head_size=RING_WIDTH, prefix=f"{prefix}.raw_key_cache", **shared)
        self.keys = QSACompressedKeyCache(
            head_size=SIZE, prefix=f"{prefix}.compressed_key_cache", **shared
        )


def _rows(cache: Any) -> Rows:
    step = get_forward_context().attn_metadata[cache.prefix]
    return Rows(cache.kv_cache[:, :, 0], step.block_table[: len(step.seq_lens)], step.slot_mapping)


class SparseAttention(Qwen3NextAttention):
    def __init__(
        self,
        *,
        vllm_config: Any,
        config: Any,
        layer_id: int,
        topk_indices_buffer: torch.Tensor,
        quant_config: Any,
        reduce_results: bool,
        prefix: str,
    ) -> None:
        heads = config.indexer_n_heads, config.indexer_kv_heads, config.indexer_head_dim
        self._require(
            sparse_attention.refusal(*heads, config.indexer_compress_ratio, config.indexer_budget)
        )
        super().__init__(
            config,
            model_config=vllm_config.model_config,
            cache_config=vllm_config.cache_config,
            quant_config=quant_config,
            reduce_results=reduce_results,
            prefix=prefix,
            mrope_positions_factor=mrope_positions_factor(vllm_config),
        )
        self.indexer = Indexer(vllm_config, config, quant_config, f"{prefix}.indexer")
        self.budget = config.indexer_budget
        self.topk_indices_buffer = topk_indices_buffer  # vLLM's draft model rearranges it

    @staticmethod
    def _require(refusal: str | None) -> None:
        if refusal:
            raise SetupError(f"In FP16 only our kernels run sparse attention, and here {refusal}.")

    def finish(self, fused: bool) -> None:
        """Once the weights are loaded."""
        self._require(contract.attention_refusal(self))
        self.fused, self.rotary = fused, mixers.rotary_layer(self)
        self.index_rotary = self.rotary._replace(
            query_weight=self.indexer.q_layernorm.weight.data,
            key_weight=self.indexer.k_layernorm.weight.data,
        )
        self._require(rotary.refusal(self.index_rotary))
        sparse_attention.prepare(self.rotary.table.device)
        gdn_projection.prepare(self.rotary.table.device)
        layers = self.qkv_proj, self.indexer.index_qk_proj
        self.joins_projections = fused and all(is_packed(p) and p.bias is None for p in layers)
        self.routes_taken = {"sparse attention": Route("Volta")}

    def _project(self, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """For attention, and for the indexer."""
        layers = self.qkv_proj, self.indexer.index_qk_proj
        if self.joins_projections:
            return gdn_projection.project_stream(x, None, *map(packed_weight, layers))[:2]
        return tuple(layer(x)[0] for layer in layers)

    def forward(self, positions: torch.Tensor, hidden_states: torch.Tensor) -> Any:
        projected, index = self._project(hidden_states)
        if get_forward_context().attn_metadata is None:  # vLLM only measures memory
            return self.o_proj(projected.new_zeros(len(projected), self.q_size))[0]
        step, layer, kv_cache, slots = get_attention_context(self.attn.layer_name)
        cache = paged(layer, kv_cache)
        heads = rotary.allocate(projected, cache)
        rotary.apply_into(heads, projected, positions, self.rotary, cache, slots, self.fused)

        ring, keys = _rows(self.indexer.ring), _rows(self.indexer.keys)
        places = get_forward_context().attn_metadata[self.indexer.keys.prefix]
        tokens = Tokens(
            places.token_to_req,
            places.logical_positions,
            places.query_start_loc[: len(keys.tables) + 1],
        )
        queries = sparse_attention.write_index(
            index, positions, self.index_rotary, tokens, ring, keys
        )
        out, tables = (
            heads.queries.new_empty(heads.queries.shape),
            step.block_table[: len(keys.tables)],
        )
        sparse_attention.attend_into(
            out, heads, self.scaling, cache, tables, queries, tokens, keys, self.budget
        )
        return self.o_proj(out.flatten(1))[0]
