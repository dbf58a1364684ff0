"""Puts our layer in the place of the host's, once the weights are loaded."""

from typing import Any

import torch
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.linear import RowParallelLinear

from inference_patches import envs
from inference_patches.errors import SetupError
from inference_patches.hosts.vllm import machine
from inference_patches.hosts.vllm.layers import linear
from inference_patches.hosts.vllm.layers.decoder import contract, mixers
from inference_patches.hosts.vllm.layers.decoder.layer import routed
from inference_patches.hosts.vllm.layers.decoder.norm import DecoderNorm
from inference_patches.hosts.vllm.loading.quantization import PackedConfig
from inference_patches.hosts.vllm.patches import peer_guard
from inference_patches.ops import all_reduce, fused_linear, rotary


def _server_refusal(routes: envs.Routes, vllm_config: Any) -> str | None:
    if not routes.decoder:
        return f"it needs {envs.QUANT_LINEAR.name} and {envs.ATTENTION.name}"
    if vllm_config.lora_config is not None:
        return "LoRA is on"
    if vllm_config.offload_config.uva.cpu_offload_gb or (
        vllm_config.offload_config.prefetch.offload_group_size
    ):
        return "weights are offloaded"
    if not isinstance(vllm_config.quant_config, PackedConfig) and not routes.batch_invariant:
        return "the checkpoint is not FP8 or NVFP4"
    return None


def _deferral_refusal(vllm_config: Any) -> str | None:
    """Why each block must sum its own output over the ranks, and not leave that to a norm."""
    if vllm_config.parallel_config.pipeline_parallel_size > 1:
        return "a pipeline stage hands on whole outputs"
    method = getattr(vllm_config.speculative_config, "method", None)
    if method in ("eagle3", "extract_hidden_states"):
        return f"{method} reads the layers' outputs"
    return None


def _all_reduce_route(deferral_refusal: str | None, device: torch.device, fused: bool) -> str:
    if deferral_refusal or not machine.has_gpu():
        return f"host ({deferral_refusal or 'a CPU has no peer memory'})"
    all_reduce.prepare(device)
    if isinstance(channel := peer_guard.tensor_parallel_channel(), str):
        return f"host ({channel})"
    return "peer memory, with the norm" if fused else "peer memory"


def _take_over(stack: Any, routes: envs.Routes, vllm_config: Any) -> None:
    layers, fused = contract.layers_of(stack), routes.fused_decode
    device = layers[0].input_layernorm.weight.device
    fused_linear.prepare(device)
    rotary.prepare(device)
    has_peers, refusal = get_tp_group().world_size > 1, _deferral_refusal(vllm_config)
    defers = has_peers and not refusal

    for module in contract.linears_of(stack):
        if linear.is_unquantized(module):
            linear.adopt(module)
        if defers and isinstance(module, RowParallelLinear):
            module.reduce_results = False
    for name, norm in stack.named_children():  # the last norm, and those of a draft's inputs
        if contract.is_gemmas(norm):
            setattr(stack, name, DecoderNorm(norm, fused, sums_ranks=defers and name == "norm"))

    taken = {"decoder": ("fused" if fused else "unfused (its flag is off)")}
    taken["decoder"] += " and batch-invariant" * routes.batch_invariant
    if has_peers:
        taken["all-reduce"] = _all_reduce_route(refusal, device, fused)
    for layer in layers:
        follows_a_block = defers and layer is not layers[0]
        layer.input_layernorm = DecoderNorm(layer.input_layernorm, fused, follows_a_block)
        layer.post_attention_layernorm = DecoderNorm(layer.post_attention_layernorm, fused, defers)
        if hasattr(layer, "self_attn"):
            layer.self_attn.attn.rotary = mixers.rotary_layer(layer.self_attn)
        layer.__class__, layer.fused, layer.routes_taken = routed(layer.__class__), fused, taken


def route(model: torch.nn.Module, routes: envs.Routes, vllm_config: Any) -> bool:
    """Returns whether the model's decoder is now ours."""
    stack = next(filter(contract.layers_of, model.modules()), None)
    if stack is None:
        reason: str | None = "its layers are not Qwen3.5's"
    else:
        reason = _server_refusal(routes, vllm_config) or contract.refusal(stack)
    if reason and routes.batch_invariant:
        flag = envs.BATCH_INVARIANT.name
        raise SetupError(f"{flag}=1 needs our decoder layers, and here {reason}. Unset the flag.")
    if reason:
        for layer in contract.layers_of(stack) if stack else [model]:
            vars(layer).setdefault("routes_taken", {})["decoder"] = f"host ({reason})"
        return False
    _take_over(stack, routes, vllm_config)
    linear.adopt_heads(model)
    return True
