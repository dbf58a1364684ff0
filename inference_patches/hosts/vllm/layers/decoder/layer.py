"""A decoder layer's forward pass, on vLLM's own modules and weights."""

import functools
from typing import Any

import torch

from inference_patches.hosts.vllm.layers.decoder import mixers
from inference_patches.hosts.vllm.layers.decoder.norm import DecoderNorm
from inference_patches.hosts.vllm.layers.experts import block as experts
from inference_patches.hosts.vllm.layers.linear import packed_weight
from inference_patches.ops import fused_linear

Stream = tuple[torch.Tensor, torch.Tensor]  # a block's output, and the residual


class _RoutedLayer:
    """Goes before vLLM's class."""

    fused: bool
    layer_type: str
    input_layernorm: DecoderNorm
    post_attention_layernorm: DecoderNorm
    linear_attn: Any
    self_attn: Any
    mlp: Any

    def _project(
        self, norm: DecoderNorm, x: torch.Tensor, residual: Any, linear: Any, gated: bool = False
    ) -> Stream:
        x, pending, residual = norm.before_linear(x, residual)
        run = fused_linear.fused_linear if self.fused else fused_linear.unfused
        out, total = run(x, pending, packed_weight(linear), gated)
        return out, residual if pending is None else total

    def _gdn(self, x: torch.Tensor, residual: Any) -> Stream:
        block = self.linear_attn
        x, pending, residual = self.input_layernorm.before_linear(x, residual)
        if not self.fused:
            return block.run(x), residual
        out, total = mixers.fused_gdn(block, x, pending)
        return out, residual if pending is None else total

    def _attention(self, x: torch.Tensor, residual: Any, positions: torch.Tensor) -> Stream:
        block = self.self_attn
        projected, residual = self._project(self.input_layernorm, x, residual, block.qkv_proj)
        heads = x.new_empty((x.shape[0], block.q_size))
        mixers.gated_attention(projected, positions, heads, block.attn.layer_name, self.fused)
        return block.o_proj(heads)[0], residual

    def forward(
        self,
        hidden_states: torch.Tensor,
        residual: torch.Tensor | None,
        positions: torch.Tensor,
        **_: object,
    ) -> Stream:
        if self.layer_type == "linear_attention":
            x, residual = self._gdn(hidden_states, residual)
        else:
            x, residual = self._attention(hidden_states, residual, positions)
        if experts.is_ours(self.mlp):  # whose launches all read the normed values
            x, residual = self.post_attention_layernorm.apply_now(x, residual)
            return self.mlp(x), residual
        norm, gate_up = self.post_attention_layernorm, self.mlp.gate_up_proj
        x, residual = self._project(norm, x, residual, gate_up, gated=True)
        return self.mlp.down_proj(x)[0], residual


@functools.cache
def routed(vllm_class: type) -> type:
    return type(f"Routed{vllm_class.__name__}", (_RoutedLayer, vllm_class), {})
