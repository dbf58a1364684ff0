"""A hyper-connection module's launches. docs/design/hyper-connections.md has the formulas."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from inference_patches.ops.hc import reference
from inference_patches.ops.hc.contract import STREAMS, Inputs, Weights, refusal
from inference_patches.runtime import devices
from inference_patches.runtime.ranks.peer_channel import PeerChannel


class Stages(NamedTuple):
    """Everything that a module writes."""

    state: torch.Tensor  # after the combine; without one, the input itself
    normed: torch.Tensor
    lowrank: torch.Tensor
    injection: torch.Tensor | None  # logits for the next combine; a final mixer has none
    mixed: torch.Tensor  # the block's input


Mix = Callable[[Weights, Inputs], Stages]


def prepare(device: torch.device) -> None:
    devices.load("hc", device)


def allocate(weights: Weights, inputs: Inputs) -> Stages:
    def rows(width: int) -> torch.Tensor:
        return inputs.state.new_empty((len(inputs.state), width))

    width = STREAMS * weights.hidden
    return Stages(
        state=inputs.state if inputs.block_output is None else rows(width),
        normed=rows(width),
        lowrank=rows(weights.lowrank),
        injection=rows(STREAMS) if weights.injects else None,
        mixed=rows(weights.hidden),
    )


def _readable(inputs: Inputs) -> list[torch.Tensor | None]:
    return [None if tensor is None else devices.aligned(tensor) for tensor in inputs]


def _norm_and_down(
    out: Stages, weights: Weights, inputs: Inputs, channel: PeerChannel | None
) -> None:
    state, block_output, injection = _readable(inputs)
    combined = None if block_output is None else out.state
    norm = block_output, injection, weights.norm, weights.eps, combined, out.normed
    rows = [
        weights.down[: weights.lowrank],
        weights.down[weights.lowrank :] if weights.injects else None,
    ]
    wholes = targets = [out.lowrank, out.injection]
    if channel:
        rows = [None if part is None else part.chunk(channel.ranks)[channel.rank] for part in rows]
        targets = [
            None if part is None else part.new_empty(len(out.normed), len(part)) for part in rows
        ]
    devices.launch("hc.norm_down", out.normed.device, state, norm, (*rows, *targets))
    if channel:
        devices.launch("hc.gather", out.normed.device, *targets, *wholes, channel.memory)


def mix_into(
    out: Stages, weights: Weights, inputs: Inputs, channel: PeerChannel | None = None
) -> None:
    """With a channel, this rank computes its share and gathers the rest, to the same bits."""
    if reason := refusal(weights, inputs, channel.ranks if channel else 1):
        raise ValueError(f"hyper-connection: {reason}")
    device = inputs.state.device
    if device.type != "cuda":
        for target, values in zip(out, reference.mix(weights, inputs), strict=True):
            if target is not None and values is not None:
                target.copy_(values)
        return

    _norm_and_down(out, weights, inputs, channel)
    peers = channel.memory if channel else None
    lowrank = devices.aligned(out.lowrank)
    devices.launch("hc.up", device, lowrank, out.normed, weights.up, out.mixed, peers)


def mix(weights: Weights, inputs: Inputs, channel: PeerChannel | None = None) -> Stages:
    out = allocate(weights, inputs)
    mix_into(out, weights, inputs, channel)
    return out


def combine(inputs: Inputs) -> torch.Tensor:
    """The first step alone, for a state that something else changes before its norm."""
    if not inputs.state.is_cuda:
        return reference.combine(inputs)
    combined = inputs.state.new_empty(inputs.state.shape)
    state, *addends = _readable(inputs)
    devices.launch(
        "hc.norm_down", combined.device, state, (*addends, None, 0.0, combined, None), None
    )
    return combined
