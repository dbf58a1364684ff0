"""What lies between the projections of a GDN or an attention block."""

from typing import Any

import torch
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.layers.attention.kv_transfer_utils import maybe_transfer_kv_layer

from inference_patches.hosts.vllm.layers.attention import paged
from inference_patches.hosts.vllm.layers.linear import packed_weight
from inference_patches.ops import act_and_mul, gdn_core, gdn_projection, rotary
from inference_patches.ops.fused_add_rms_norm import Norm


def gdn_step(qkvz: torch.Tensor, ba: torch.Tensor, out: torch.Tensor, layer_name: str) -> None:
    layer = get_forward_context().no_compile_layers[layer_name]
    if (arguments := layer.core_arguments()) is None:
        out.zero_()
        return
    qkv, z = qkvz.tensor_split([layer.qkv_width], dim=1)
    norm = gdn_core.OutputNorm(z, layer.norm.weight.data, layer.norm.eps, layer.norm.activation)
    gdn_core.step_into(out, gdn_core.Tokens(qkv, *ba.chunk(2, dim=1)), norm, *arguments)


def fused_gdn(block: Any, x: torch.Tensor, norm: Norm | None) -> tuple[torch.Tensor, torch.Tensor]:
    """A whole GDN block in three launches. Returns its output, and the norm's sum."""
    weights = packed_weight(block.in_proj_qkvz), packed_weight(block.in_proj_ba)
    qkvz, ba, total = gdn_projection.project_stream(x, norm, *weights)
    heads = x.new_empty((x.shape[0], block.value_dim // block.tp_size))
    gdn_step(qkvz, ba, heads, block.prefix)
    return block.out_proj(heads)[0], total


def rotary_layer(block: Any) -> rotary.Layer:
    rope, weights = block.rotary_emb, (block.q_norm.weight.data, block.k_norm.weight.data)
    sections = getattr(rope, "mrope_section", None) or [rope.rotary_dim // 2, 0, 0]
    axes = rotary.frequency_axes(sections, getattr(rope, "mrope_interleaved", False))
    table = rope.cos_sin_cache
    return rotary.Layer(*weights, block.q_norm.variance_epsilon, axes.to(table.device), table)


@maybe_transfer_kv_layer
def gated_attention(
    projected: torch.Tensor,
    positions: torch.Tensor,
    out: torch.Tensor,
    layer_name: str,
    fused: bool,
) -> None:
    step, layer, kv_cache, slots = get_attention_context(layer_name)
    if step is None:  # vLLM only measures memory
        out.zero_()
        return
    cache = paged(layer, kv_cache)
    queries, gates = heads = rotary.allocate(projected, cache)
    rotary.apply_into(heads, projected, positions, layer.rotary, cache, slots, fused)
    layer.impl.attend(out.view_as(queries), queries, cache, step, gates if fused else None)
    if not fused:
        act_and_mul.product_into(out, out, gates.view_as(out), silu=False)
