"""Puts our layer in the place of vLLM's, once the weights are loaded."""

from typing import Any

from vllm.model_executor.layers.linear import RowParallelLinear

from inference_patches.hosts.vllm.layers.decoder import contract, mixers
from inference_patches.hosts.vllm.layers.decoder.layer import routed
from inference_patches.hosts.vllm.layers.decoder.norm import DecoderNorm
from inference_patches.hosts.vllm.layers.experts import block as experts
from inference_patches.ops import fused_linear, rotary
from inference_patches.plan import Plan, table


def _take_over(stack: Any, plan: Plan) -> None:
    layers, fused = contract.layers_of(stack), plan.engine.flags.fused_decode
    device = layers[0].input_layernorm.weight.device
    fused_linear.prepare(device)
    rotary.prepare(device)
    defers = plan.engine.ranks > 1 and not plan.deferral_refusal

    for module in stack.modules():
        if defers and (isinstance(module, RowParallelLinear) or experts.is_ours(module)):
            module.reduce_results = False
    for name, norm in stack.named_children():  # the last norm, and those of a draft's inputs
        if contract.is_gemmas(norm):
            setattr(stack, name, DecoderNorm(norm, fused, sums_ranks=defers and name == "norm"))
    for layer in layers:
        follows_a_block = defers and layer is not layers[0]
        layer.input_layernorm = DecoderNorm(layer.input_layernorm, fused, follows_a_block)
        layer.post_attention_layernorm = DecoderNorm(layer.post_attention_layernorm, fused, defers)
        if hasattr(layer, "self_attn"):
            layer.self_attn.attn.rotary = mixers.rotary_layer(layer.self_attn)
        layer.__class__, layer.fused = routed(layer.__class__), fused


def _hand_on_the_residual_whole(model: Any) -> None:
    """These layers keep it in FP32, and a later pipeline stage would take it in FP16."""
    if (make := getattr(model, "make_empty_intermediate_tensors", None)) is None:
        return

    def with_fp32_residual(*args: Any, **kwargs: Any) -> Any:
        buffers = make(*args, **kwargs)
        buffers["residual"] = buffers["residual"].float()
        return buffers

    model.make_empty_intermediate_tensors = with_fp32_residual


def route(model: Any, plan: Plan) -> None:
    stack, taken = contract.stack_of(model), table.of_decoder_layer(plan)
    is_known = stack is not None and plan.model.text.has_plain_gdn_stack
    for layer in contract.layers_of(stack) if is_known else [model]:
        vars(layer).setdefault("routes_taken", {}).update(taken)
    if stack is not None:
        _hand_on_the_residual_whole(model)
    if plan.decoder.is_ours:
        _take_over(stack, plan)
