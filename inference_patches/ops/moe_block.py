"""A whole block of experts: the router, the routed experts, the shared one and their sum.

A small step takes three launches, with the bits of the eight that it takes unfused.
"""

from typing import NamedTuple

import torch

from inference_patches.formats.packed import PackedWeight
from inference_patches.ops import act_and_mul, gdn_projection, library, linear, moe
from inference_patches.runtime import devices, native

_MAX_SHARED_WIDTH = native.limit("shared_width")


class Block(NamedTuple):
    router: PackedWeight  # FP16: a row for each expert, and last one for the shared expert's gate
    experts: moe.Experts
    shared_gate_up: PackedWeight
    shared_down: PackedWeight
    choices: int
    renormalizes: bool


def prepare(device: torch.device) -> None:
    moe.prepare(device)
    gdn_projection.prepare(device)


def _is_small(gate_up: torch.Tensor, down: PackedWeight) -> bool:
    """Whether the shared expert runs on the FP32 cores, a token at a time as the routed ones do."""
    tokens, rows = gate_up.shape
    fits = tokens <= moe.MAX_UNGROUPED_TOKENS and rows <= 2 * _MAX_SHARED_WIDTH
    return gate_up.is_cuda and fits and down.order is None


def _shared_output(gate_up: torch.Tensor, down: PackedWeight) -> torch.Tensor:
    if not _is_small(gate_up, down):
        return linear.linear(act_and_mul.activate(gate_up), down)
    out = gate_up.new_empty(len(gate_up), down.rows)
    devices.launch("moe.shared_expert", out.device, (gate_up, linear.native_weight(down), out))
    return out


def _mix(
    x: torch.Tensor,
    logits: torch.Tensor,
    gate_up: torch.Tensor,
    choices: int,
    renormalizes: bool,
    fused: bool,
    routed_gate_up: PackedWeight,
    routed_down: PackedWeight,
    down: PackedWeight,
) -> torch.Tensor:
    out, experts = x.new_empty(x.shape), moe.Experts(routed_gate_up, routed_down)
    if not len(x):
        return out
    if fused and _is_small(gate_up, down) and not moe.is_grouped(x, experts):
        shared = gate_up, linear.native_weight(down), x.new_empty(x.shape)
        routing = moe.allocate_routing(logits, choices)
        moe.launch_by_pairs(out, x, experts, routing, (logits, renormalizes, shared))
        return out
    routing = moe.route(logits, choices, renormalizes)
    moe.mix_into(out, x, experts, routing)
    return out.add_(_shared_output(gate_up, down).mul_(routing.openings))


# One operator, since Inductor would join the last product and sum, and round once.
_op = library.define(
    "moe(Tensor x, Tensor logits, Tensor shared_gate_up, int choices, bool renormalizes, "
    "bool fused, PackedWeight gate_up, PackedWeight down, PackedWeight shared_down) -> Tensor",
    _mix,
    library.allocate_like_first,
)


def run(x: torch.Tensor, block: Block, fused: bool) -> torch.Tensor:
    if fused:
        gate_up, logits, _ = gdn_projection.project_stream(
            x, None, block.shared_gate_up, block.router
        )
    else:
        gate_up, logits = linear.linear(x, block.shared_gate_up), linear.linear(x, block.router)
    weights = *block.experts, block.shared_down
    out: torch.Tensor = _op(x, logits, gate_up, block.choices, block.renormalizes, fused, *weights)
    return out
