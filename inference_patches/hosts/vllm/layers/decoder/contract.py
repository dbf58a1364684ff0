"""Which decoders our layer can stand for. It takes all the layers of a model or none."""

from collections.abc import Iterator
from typing import Any

import torch
from vllm.model_executor.layers.layernorm import GemmaRMSNorm
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.rotary_embedding import MRotaryEmbedding, RotaryEmbedding
from vllm.model_executor.models import qwen3_next

from inference_patches.hosts.vllm import release
from inference_patches.hosts.vllm.layers.attention import VoltaAttention
from inference_patches.hosts.vllm.layers.decoder.mixers import rotary_layer
from inference_patches.hosts.vllm.layers.linear import is_packed, is_unquantized
from inference_patches.ops import gated_product, rotary, stream_norm


def layers_of(module: torch.nn.Module) -> list[Any]:
    """Those of this pipeline stage, if the module is a stack of the layers that we know."""
    known = release.find("decoder layer").forward
    stack = getattr(module, "layers", None)
    layers = stack if isinstance(stack, torch.nn.ModuleList) else ()
    return [layer for layer in layers if type(layer).forward is known]


def is_gemmas(norm: torch.nn.Module) -> bool:
    return type(norm) in (GemmaRMSNorm, release.find("decoder norm"))


def linears_of(module: torch.nn.Module) -> list[Any]:
    # vLLM builds a GDN layer's convolution as a linear, but never runs it as one.
    found = (linear for linear in module.modules() if isinstance(linear, LinearBase))
    return [linear for linear in found if not linear.prefix.endswith(".conv1d")]


def attention_refusal(block: Any) -> str | None:
    impl, rope = block.attn.impl, block.rotary_emb
    if not isinstance(impl, VoltaAttention) or impl.refusal:
        return "attention is the host's"
    if not block.attn_output_gate or getattr(block.attn, "calculate_kv_scales", False):
        return "attention has no output gate, or calculates its KV scales"
    plain_kinds = RotaryEmbedding.forward_native, MRotaryEmbedding.forward_native
    if type(rope).forward_native not in plain_kinds or not rope.is_neox_style:
        return f"RoPE is a {type(rope).__name__} that does not turn halves by a table"
    return rotary.refusal(rotary_layer(block))


def _refusals(layer: Any) -> Iterator[str | None]:
    if type(layer.mlp) is not qwen3_next.Qwen3NextMLP:
        yield "its MLP is a mixture of experts"
    if layer.mlp.down_proj.input_size_per_partition % gated_product.UNIT:
        yield f"a rank's MLP is not a multiple of {gated_product.UNIT} wide"
    if layer.layer_scale:
        yield "it scales its blocks' outputs"
    for norm in (layer.input_layernorm, layer.post_attention_layernorm):
        yield (
            stream_norm.weight_refusal(norm.weight)
            if is_gemmas(norm)
            else "its norms are not Gemma's"
        )
    if layer.layer_type == "linear_attention":
        block = layer.linear_attn
        yield block.layout_refusal() or block.core_refusal() or block.norm_refusal()
    else:
        yield attention_refusal(layer.self_attn)


def refusal(stack: torch.nn.Module) -> str | None:
    for linear in linears_of(stack):
        if linear.bias is not None or not (is_packed(linear) or is_unquantized(linear)):
            return "a linear has a bias, or a format of the host's"
    reasons = (reason for layer in layers_of(stack) for reason in _refusals(layer))
    return next(filter(None, reasons), None)
