"""The hooks into vLLM 0.35, and its hyper-connection kernels as a peer. vLLM is imported on use."""

from typing import Any

import torch
from torch.nn.functional import linear

from inference_patches.envs import Routes
from inference_patches.hosts.vllm import hyper_connection
from inference_patches.ops import hc


def register(routes: Routes) -> None:
    """`GatedResidual` is in no registry: its instances are rerouted once they are loaded."""


def before_load(vllm_config: Any) -> None:
    from vllm.v1.worker.gpu_worker import Worker

    from inference_patches.hosts.vllm import peer_guard

    peer_guard.guard(Worker)


def _server_refusal(vllm_config: Any) -> str | None:
    import vllm.envs

    if vllm_config.lora_config is not None:
        return "LoRA is on"
    if vllm.envs.VLLM_BATCH_INVARIANT:
        return "VLLM_BATCH_INVARIANT wants one kernel for every batch size"
    return None


def _sharding_refusal(vllm_config: Any) -> str | None:
    from vllm.models.qwen4_exp.common.hyperconnection import is_hc_sequence_parallel_enabled

    if is_hc_sequence_parallel_enabled(vllm_config):
        return "sequence parallelism gives the ranks different tokens"
    if vllm_config.parallel_config.pipeline_parallel_size > 1:
        return "a later pipeline stage would not learn of a lost rank"
    return None


def after_load(model: torch.nn.Module, routes: Routes, vllm_config: Any) -> None:
    from vllm.distributed import get_tp_group
    from vllm.models.qwen4_exp.nvidia.hyperconnection import GatedResidual

    from inference_patches.hosts.vllm import peer_guard

    for module in model.modules():
        if type(module) is GatedResidual:
            hyper_connection.route(
                module,
                _server_refusal(vllm_config),
                get_tp_group().world_size,
                lambda: _sharding_refusal(vllm_config) or peer_guard.tensor_parallel_channel(),
            )


def stock_combine(inputs: hc.Inputs) -> torch.Tensor:
    from vllm.models.qwen4_exp.nvidia.ops import hc as kernels

    combined: torch.Tensor = kernels.hc_combine(*inputs, hc.STREAMS)
    return combined


def stock_mix(weights: hc.Weights, inputs: hc.Inputs) -> hc.Stages:
    """Triton and cuBLAS: what vLLM runs in FP16 on a card without Hopper's own kernels."""
    from vllm.models.qwen4_exp.nvidia.ops import hc as kernels

    norm = weights.norm, weights.eps, hc.STREAMS
    if inputs.block_output is None:
        state, normed = inputs.state, kernels.grouped_gemma_rmsnorm(inputs.state, *norm)
    else:
        state, normed = kernels.hc_combine_norm(*inputs, *norm)
    # vLLM pads the down weight to a multiple of 16 rows, and so does the benchmark's storage.
    padded = weights.down.as_strided(
        (-(-len(weights.down) // 16) * 16, len(weights.up)), weights.down.stride()
    )
    down = linear(normed, padded)
    lowrank = kernels.hc_silu(down[:, : weights.lowrank], hc.STREAMS)
    mixed = kernels.hc_gate_mix(normed, linear(lowrank, weights.up), hc.STREAMS)
    injection = down[:, weights.lowrank : len(weights.down)] if weights.injects else None
    return hc.Stages(state, normed, lowrank, injection, mixed)
