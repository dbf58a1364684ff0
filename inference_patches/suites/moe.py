"""The experts of one TP4 rank of Flash-Next."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from inference_patches.formats.packed import PackedWeight, concatenate, pack_fp16
from inference_patches.formats.quantize import Integers, pack
from inference_patches.formats.stored_linear import Stored
from inference_patches.ops import moe, moe_block, read_floor
from inference_patches.suites.support import timing
from inference_patches.suites.support.checks import Check, GuardedOutput, close_to_fp64, same_bits
from inference_patches.suites.support.weights import exact_weight, random_activations, random_stored

_EXPERTS, _CHOICES, _HIDDEN, _WIDTH = 512, 10, 2560, 160
_DISTINCT = 16  # experts that are made, and repeated to fill a layer
_FOUR_ROUNDINGS = 3.5  # gate, up, their product, and in prefill each expert's output


def _stored(format: str, device: torch.device) -> list[Stored | Integers]:
    sizes = (2 * _WIDTH, _HIDDEN), (_HIDDEN, _WIDTH)
    return [random_stored(format, _DISTINCT * rows, columns, device) for rows, columns in sizes]


def _block(experts: moe.Experts, device: torch.device) -> moe_block.Block:
    """With a 16-bit router and shared expert, as published."""

    def weight(rows: int, columns: int) -> PackedWeight:
        return pack_fp16(random_activations(rows, columns, device) / columns**0.5)

    shared = weight(2 * _WIDTH, _HIDDEN), weight(_HIDDEN, _WIDTH)
    return moe_block.Block(weight(experts.number + 1, _HIDDEN), experts, *shared, _CHOICES, True)


def verify(device: torch.device) -> Iterator[Check]:
    moe_block.prepare(device)
    logits = 3 * random_activations(100, _EXPERTS + 1, device)
    routing = moe.route(logits, _CHOICES, renormalize=True)
    best = logits[:, :-1].topk(_CHOICES).values
    is_right = torch.equal(logits.gather(1, routing.chosen.long()), best)
    yield Check(f"the best {_CHOICES} of {_EXPERTS}", is_right, "by their logits")
    yield close_to_fp64("their weights", routing.weights.half(), best.double().softmax(1), 1.5)
    for format in ("nvfp4", "int4 g32 zeros"):
        yield from _check_experts(format, device)


def _check_experts(format: str, device: torch.device) -> Iterator[Check]:
    stored = _stored(format, device)
    experts = moe.Experts(*map(pack, stored))
    gate_up, down = (exact_weight(stack).unflatten(0, (_DISTINCT, -1)) for stack in stored)
    for tokens in (1, 8, moe.MAX_UNGROUPED_TOKENS + 1):
        x, out = random_activations(tokens, _HIDDEN, device), GuardedOutput(tokens, _HIDDEN, device)
        routing = moe.route(random_activations(tokens, _DISTINCT + 1, device), _CHOICES, True)
        moe.mix_into(out.target(), x, experts, routing)
        gates, ups = torch.einsum("th,enh->ten", x.double(), gate_up).chunk(2, dim=2)
        weights = gates.new_zeros(tokens, _DISTINCT).scatter(
            1, routing.chosen.long(), routing.weights.double()
        )
        inner = weights[..., None] * gates * gates.sigmoid() * ups
        exact = torch.einsum("tew,ehw->th", inner, down)
        yield close_to_fp64(f"{format} experts M={tokens}", out.result(), exact, _FOUR_ROUNDINGS)

    block = _block(experts, device)
    for tokens in (1, 4):
        x = random_activations(tokens, _HIDDEN, device)
        fused, unfused = (moe_block.run(x, block, is_fused) for is_fused in (True, False))
        yield same_bits(f"the fused {format} block M={tokens}", [fused], [unfused])


def _bytes(*weights: PackedWeight) -> int:
    return sum(part.nbytes for weight in weights for part in weight.tensors())


def _row(tokens: int, layer: moe.Experts, device: torch.device) -> dict[str, Any]:
    """Each call takes other experts, so L2 stays cold."""
    x, out = (random_activations(tokens, _HIDDEN, device) for _ in range(2))
    size = _bytes(*layer) // _EXPERTS
    size *= min(_EXPERTS, tokens * _CHOICES)
    order = torch.randperm(_EXPERTS, dtype=torch.int32, device=device)

    def ours() -> timing.Call:
        nonlocal order
        routing = moe.route(random_activations(tokens, _EXPERTS + 1, device), _CHOICES, True)
        if (pairs := tokens * _CHOICES) < _EXPERTS:
            routing.chosen.view(-1).copy_((order := order.roll(pairs))[:pairs])
        return partial(moe.mix_into, out, x, layer, routing)

    floor = partial(read_floor.reader, size, device)
    return timing.timed_row(f"experts M={tokens}", {"ours": ours, "floor": floor}, size)


def _block_row(tokens: int, layer: moe.Experts, device: torch.device) -> dict[str, Any]:
    """Each call has a router of its own, and so other experts."""

    def call(fused: bool) -> timing.Call:
        x = random_activations(tokens, _HIDDEN, device)
        return partial(moe_block.run, x, _block(layer, device), fused)

    block = _block(layer, device)
    size = tokens * _CHOICES * _bytes(*layer) // _EXPERTS
    size += _bytes(block.router, block.shared_gate_up, block.shared_down)
    contenders = {"ours": partial(call, True), "unfused": partial(call, False)}
    floor = partial(read_floor.reader, size, device)
    return timing.timed_row(f"block M={tokens}", {**contenders, "floor": floor}, size)


def bench(device: torch.device) -> timing.Report:
    moe_block.prepare(device)
    repeats = _EXPERTS // _DISTINCT
    layer = moe.Experts(*(concatenate([pack(s)] * repeats) for s in _stored("nvfp4", device)))
    rows = [_row(tokens, layer, device) for tokens in (1, 4, 16, 2048)]
    logits = random_activations(1, _EXPERTS + 1, device)
    router = {"ours": lambda: partial(moe.route, logits, _CHOICES, True)}
    rows.append(timing.timed_row(f"the best {_CHOICES} of {_EXPERTS}", router, logits.nbytes))
    rows += [_block_row(tokens, layer, device) for tokens in (1, 4, 16)]
    return timing.Report(
        rows, [f"M=1, ours / floor: {rows[0]['ours_us'] / rows[0]['floor_us']:.2f}"]
    )
