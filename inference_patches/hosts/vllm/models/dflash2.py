"""DFlash2 on our kernels, within FP16's range. See docs/design/speculation.md.

Its residual stream reaches about 158,000, so it is kept at 1/256 of its size: each linear that
writes to it has that factor in its row scales, and a norm does not notice it. The norms' weights
go into the columns of the linears behind them.
"""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.models.qwen3_dflash2 import DFlash2Qwen3ForCausalLM

from inference_patches.formats import quantize
from inference_patches.formats.packed import PackedWeight
from inference_patches.hosts.vllm.layers import attention
from inference_patches.hosts.vllm.layers.decoder import mixers
from inference_patches.hosts.vllm.layers.linear import install_rounded, packed_weight, row_ranges
from inference_patches.ops import fused_linear, linear, rotary
from inference_patches.ops.fused_add_rms_norm import Norm, Normed, fused_add_rms_norm
from inference_patches.plan import Plan
from inference_patches.plan.routes import DRAFT_FORMAT

_STREAM = 2.0**-8
_HALFWAY = 2.0**-4  # of an MLP's product and of the target's layers; the next linear does the rest


def _keep_for_the_drafter(
    stack: Any, kept: list[torch.Tensor], number: int, x: torch.Tensor, residual: Any
) -> list[torch.Tensor]:
    """The target's stream behind `number` layers."""
    if number in stack.aux_hidden_state_layers:
        if getattr(stack.norm, "sums_ranks", False):  # then x is still one rank's share
            x = tensor_model_parallel_all_reduce(x)
        kept.append(torch.mul(x + residual.float(), _HALFWAY, out=torch.empty_like(x)))
    return kept


def route_target(model: Any) -> None:
    stack = getattr(model, "language_model", model).model
    stack._maybe_add_hidden_state = functools.partial(_keep_for_the_drafter, stack)


def _round(layer: Any, columns: torch.Tensor | float = 1.0, rows: Any = 1.0) -> None:
    """To FP8, with a factor on each of its columns and rows."""
    install_rounded(layer, (part * columns for part in row_ranges(layer)), DRAFT_FORMAT)
    layer.row_scales.data *= rows


def _context_rows(layers: Iterable[Any], norm_weight: torch.Tensor) -> PackedWeight:
    """Every layer's keys and values, as one linear."""
    blocks = (layer.self_attn for layer in layers)
    ranges = (block.qkv_proj.weight[block.q_size :].float() * norm_weight for block in blocks)
    return quantize.rounded(ranges, DRAFT_FORMAT)


def _prepare_layer(layer: Any) -> None:
    block, mlp = layer.self_attn, layer.mlp
    # The convolution between a norm and its linear works on each channel alone.
    for reader in (layer.attention_conv.kernel_projection, block.qkv_proj):
        _round(reader, layer.input_layernorm.weight.data)
    for reader in (layer.mlp_conv.kernel_projection, mlp.gate_up_proj):
        _round(reader, layer.post_attention_layernorm.weight.data)
    mlp.gate_up_proj.row_scales.data.chunk(2)[1].mul_(_HALFWAY)
    _round(mlp.down_proj, rows=_STREAM / _HALFWAY)
    _round(block.o_proj, rows=_STREAM)
    own = mixers.rotary_layer(block)  # whose norms multiply by 1 + w, where these do by w
    block.attn.rotary = own._replace(
        query_weight=own.query_weight - 1, key_weight=own.key_weight - 1
    )


def _attend(block: Any, x: torch.Tensor, positions: torch.Tensor) -> Any:
    projected = block.qkv_proj(x)[0]
    queries, heads = x.new_empty((2, len(x), block.num_heads, block.head_dim))
    step, layer, kv_cache, slots = get_attention_context(block.attn.layer_name)
    if step is None:  # vLLM only measures memory
        heads.zero_()
    else:
        cache = attention.paged(layer, kv_cache)
        rotary.apply_ungated_into(queries, projected, positions, layer.rotary, cache, slots)
        layer.impl.attend(heads, queries, cache, step)
    return block.o_proj(heads.flatten(1))[0]


class VoltaDrafter(DFlash2Qwen3ForCausalLM):
    """Takes the place of the loaded model's class. Its convolutions and selector stay vLLM's."""

    def prepare(self) -> None:
        stack = self.model
        self.no_weight = torch.zeros_like(stack.norm.weight.data)
        self.context_rows = _context_rows(stack.layers, stack.hidden_norm.weight.data)
        stack._fused_kv_weight = None  # vLLM's own, in 16 bits
        _round(stack.fc, rows=_STREAM / _HALFWAY)
        for layer in stack.layers:
            _prepare_layer(layer)

    def _norm(self, x: torch.Tensor, residual: Any, scale: float = _STREAM) -> Normed:
        return fused_add_rms_norm(
            x, Norm(residual, self.no_weight, self.config.rms_norm_eps * scale**2)
        )

    def forward(
        self, input_ids: torch.Tensor, positions: torch.Tensor, inputs_embeds: Any = None
    ) -> Any:
        embedded = self.embed_input_ids(input_ids) if inputs_embeds is None else inputs_embeds
        x, stream = self._norm(embedded, None, scale=1)
        stream *= _STREAM
        for layer in self.model.layers:
            x, taps = layer.attention_conv.prepare(x)
            x = _attend(layer.self_attn, x, positions)
            x, stream = self._norm(layer.attention_conv.finish(x, taps), stream)
            x, taps = layer.mlp_conv.prepare(x)
            x, _ = fused_linear.fused_linear(x, None, packed_weight(layer.mlp.gate_up_proj), True)
            x = layer.mlp.down_proj(x)[0]
            x, stream = self._norm(layer.mlp_conv.finish(x, taps), stream)
        return x * self.model.norm.weight

    def precompute_and_store_context_kv(
        self, context_states: torch.Tensor, context_positions: torch.Tensor, slots: Any = None
    ) -> None:
        """`slots` may be one tensor, or one for each layer. vLLM gives none while it measures."""
        layers = [layer.self_attn.attn for layer in self.model.layers]
        projected = linear.linear(self._norm(context_states, None).values, self.context_rows)
        each = slots if isinstance(slots, list | tuple) else [slots] * len(layers)
        for layer, rows, own in zip(layers, projected.chunk(len(layers), dim=1), each, strict=True):
            if own is not None:
                cache = attention.paged(layer, layer.kv_cache)
                rotary.apply_ungated_into(None, rows, context_positions, layer.rotary, cache, own)


def route(model: Any, plan: Plan) -> None:
    model.routes_taken = {"drafter": plan.drafter}
    device = model.model.norm.weight.device
    fused_linear.prepare(device)
    rotary.prepare(device)
    for layer in model.model.layers:
        attention.route(layer.self_attn.attn, plan)
    model.__class__ = VoltaDrafter
    model.prepare()
