"""vLLM's hyper-connection kernels, as a baseline. vLLM is imported on use."""

import torch
from torch.nn.functional import linear

from inference_patches.ops import hc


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
