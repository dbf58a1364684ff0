"""Whether loaded layers are built as those that our layer stands for. The plan checks the sizes."""

from collections.abc import Iterator
from typing import Any

import torch
from vllm.model_executor.layers.layernorm import GemmaRMSNorm
from vllm.model_executor.layers.rotary_embedding import MRotaryEmbedding, RotaryEmbedding
from vllm.model_executor.models import qwen3_next
from vllm.models.qwen3_5.nvidia.model import Qwen3_5DecoderLayer, Qwen3_5RMSNorm

from inference_patches.hosts.vllm.layers.attention import VoltaAttention
from inference_patches.hosts.vllm.layers.decoder.mixers import rotary_layer
from inference_patches.hosts.vllm.layers.experts import block as experts
from inference_patches.hosts.vllm.layers.linear import is_linear, is_packed, is_unquantized
from inference_patches.ops import rotary
from inference_patches.plan.routes import FOREIGN_LAYERS


def layers_of(module: Any) -> list[Any]:
    """Those of this pipeline stage, if the module is a stack of the layers that we know."""
    stack = getattr(module, "layers", None)
    layers = stack if isinstance(stack, torch.nn.ModuleList) else ()
    return [layer for layer in layers if type(layer).forward is Qwen3_5DecoderLayer.forward]


def stack_of(model: torch.nn.Module) -> Any:
    return next(filter(layers_of, model.modules()), None)


def is_gemmas(norm: torch.nn.Module) -> bool:
    return type(norm) in (GemmaRMSNorm, Qwen3_5RMSNorm)


def attention_refusal(block: Any) -> str | None:
    impl, rope = block.attn.impl, block.rotary_emb
    if not isinstance(impl, VoltaAttention) or impl.refusal:
        return "attention is vLLM's"
    if not block.attn_output_gate:
        return "attention has no output gate"
    plain_kinds = RotaryEmbedding.forward_native, MRotaryEmbedding.forward_native
    if type(rope).forward_native not in plain_kinds or not rope.is_neox_style:
        return f"RoPE is a {type(rope).__name__} that does not turn halves by a table"
    return rotary.refusal(rotary_layer(block))


def _refusals(layer: Any) -> Iterator[str | None]:
    if type(layer.mlp) is not qwen3_next.Qwen3NextMLP and not experts.is_ours(layer.mlp):
        yield "its MLP is not Qwen3.5's"
    if layer.layer_scale:
        yield "it scales its blocks' outputs"
    if not (is_gemmas(layer.input_layernorm) and is_gemmas(layer.post_attention_layernorm)):
        yield "its norms are not Gemma's"
    if layer.layer_type != "linear_attention":
        yield attention_refusal(layer.self_attn)


def refusal(model: torch.nn.Module) -> str | None:
    if (stack := stack_of(model)) is None:
        return FOREIGN_LAYERS
    for linear in filter(is_linear, stack.modules()):
        if linear.bias is not None or not (is_packed(linear) or is_unquantized(linear)):
            return "a linear has a bias, or a format of vLLM's"
    reasons = (reason for layer in layers_of(stack) for reason in _refusals(layer))
    return next(filter(None, reasons), None)
