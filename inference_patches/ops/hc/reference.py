"""The module in PyTorch: FP32 arithmetic with the kernels' rounding points, in torch's order."""

import torch

from inference_patches.ops.hc.contract import STREAMS, Inputs, Weights


def _streams(values: torch.Tensor) -> torch.Tensor:
    return values.float().unflatten(1, (STREAMS, -1))


def combine(inputs: Inputs) -> torch.Tensor:
    state, block_output, injection = inputs
    if block_output is None:
        return state
    added = block_output.float()[:, None]
    if injection is not None:
        added = added * 2 * (_streams(injection) / STREAMS).sigmoid()
    return (_streams(state) + added).flatten(1).to(state.dtype)


def mix(weights: Weights, inputs: Inputs) -> tuple[torch.Tensor | None, ...]:
    """The fields of `Stages`."""
    dtype = inputs.state.dtype

    def project(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return (x.float() @ weight.float().T).to(dtype)

    state = combine(inputs)
    streams = _streams(state)
    scaled = streams * (streams.square().mean(2, keepdim=True) + weights.eps).rsqrt()
    normed = (scaled + scaled * weights.norm.view(-1, weights.hidden)).flatten(1).to(dtype)
    down = project(normed, weights.down)
    lowrank = torch.nn.functional.silu(down[:, : weights.lowrank].float() / STREAMS).to(dtype)
    gates = _streams(project(lowrank, weights.up)).sigmoid()
    mixed = (gates * _streams(normed)).mean(1).to(dtype)
    return state, normed, lowrank, down[:, weights.lowrank :] if weights.injects else None, mixed
