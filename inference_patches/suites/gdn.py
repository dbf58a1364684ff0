"""The two GDN fusions against the unfused route, whose bits they must keep."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import torch

from inference_patches.formats.quantize import pack
from inference_patches.ops import gated_norm, gdn_projection, read_floor
from inference_patches.suites import baselines
from inference_patches.suites.support import timing
from inference_patches.suites.support.checks import Check, GuardedOutput, close_to_fp64, same_bits
from inference_patches.suites.support.weights import (
    exact_weight,
    random_activations,
    random_stored,
    stored_bytes,
)

_HEAD, _EPS = 128, 1e-6
# Hidden size, and a rank's key and value heads.
_RANKS = {
    "27B TP4": (5120, 4, 12),
    "27B TP2": (5120, 8, 24),
    "27B TP1": (5120, 16, 48),
    "Flash-Next TP4": (2560, 4, 12),
    "small": (272, 1, 3),
}
_QUANTIZED = "fp8", "fp8_block", "nvfp4", "int4", "int8"
_FORMATS = [(qkvz, ba) for qkvz in _QUANTIZED for ba in ("fp16", qkvz)]
_NORM_DRAWS = 200  # another order of summation would change only a rare value


def _widths(key_heads: int, value_heads: int) -> list[int]:
    return [(2 * key_heads + value_heads) * _HEAD, value_heads * _HEAD, value_heads, value_heads]


def _check_projection(rank: str, formats: tuple[str, str], device: torch.device) -> Iterator[Check]:
    hidden, *heads = _RANKS[rank]
    widths = _widths(*heads)
    stored = [
        random_stored(formats[0], sum(widths[:2]), hidden, device),
        random_stored(formats[1], sum(widths[2:]), hidden, device),
    ]
    qkvz, ba = map(pack, stored)
    exact = torch.cat([exact_weight(weight) for weight in stored])
    for tokens in (1, 3):
        case = f"projection {rank} {'+'.join(formats)} M={tokens}"
        x = random_activations(tokens, hidden, device)
        outputs = [GuardedOutput(tokens, width, device) for width in (*widths, widths[1])]
        gdn_projection.project_into([output.target() for output in outputs], x, qkvz, ba)
        *results, zeros = (output.result() for output in outputs)
        yield close_to_fp64(case, torch.cat(results, dim=1), x.double() @ exact.T, 1.5)
        unfused = gdn_projection.unfused(x, qkvz, ba, widths[0])
        fused = torch.cat((*results, zeros), dim=1)
        yield same_bits(f"{case} = unfused", [fused], [torch.cat(unfused, dim=1)])


def _norm_inputs(rows: int, width: int, device: torch.device) -> list[torch.Tensor]:
    magnitudes = 10 ** (10 * torch.rand(rows, 1, device=device) - 4)  # below eps to beyond FP16
    x, z = (random_activations(rows, width, device) for _ in range(2))
    return [x * magnitudes, 4 * z, 1 + random_activations(1, width, device)[0] / 4]


def _check_norm(rows: int, width: int, gate: str, device: torch.device) -> Iterator[Check]:
    case = f"norm {rows} x {width} {gate}"
    x, z, weight = _norm_inputs(rows, width, device)
    out = GuardedOutput(rows, width, device)
    gated_norm.norm_into(out.target(), x, z, weight, _EPS, gate)
    exact = x.double() / (x.double().square().mean(1, keepdim=True) + _EPS).sqrt() * weight
    exact = exact / (1 + (-z.double()).exp()) * (z if gate == "silu" else 1)
    yield close_to_fp64(case, out.result(), exact, 1.5)

    if device.type != "cuda":
        return
    if not baselines.installed():
        yield Check(f"{case} = unfused", None, "the unfused norm is vLLM's, which is not installed")
        return
    draws = [_norm_inputs(rows, width, device) for _ in range(_NORM_DRAWS)]
    ours = torch.cat([gated_norm.gated_norm(*draw, _EPS, gate) for draw in draws])
    theirs = torch.cat([baselines.routed_norm()(*draw, _EPS, gate, False) for draw in draws])
    yield same_bits(f"{case} = unfused", [ours], [theirs])


def verify(device: torch.device) -> Iterator[Check]:
    gdn_projection.prepare(device)
    gated_norm.prepare(device)
    for rank in _RANKS if device.type == "cuda" else ["small"]:
        for formats in _FORMATS:
            yield from _check_projection(rank, formats, device)
    for width, gate in itertools.product(gated_norm.WIDTHS, ("silu", "sigmoid")):
        yield from _check_norm(12, width, gate, device)


def bench(device: torch.device) -> timing.Report:
    gdn_projection.prepare(device)
    gated_norm.prepare(device)
    hidden, key_heads, value_heads = _RANKS["27B TP4"]
    widths = _widths(key_heads, value_heads)
    qkvz = random_stored("fp8", sum(widths[:2]), hidden, device)
    ba = random_stored("fp16", sum(widths[2:]), hidden, device)
    size = stored_bytes(qkvz) + stored_bytes(ba)
    x = random_activations(1, hidden, device)

    def project(route: Callable[..., object]) -> Callable[[], timing.Call]:
        return lambda: partial(route, x, pack(qkvz), pack(ba), widths[0])

    def normalize(route: Callable[..., object], *one_pass: bool) -> Callable[[], timing.Call]:
        inputs = _norm_inputs(value_heads, _HEAD, device)
        return lambda: partial(route, *inputs, _EPS, "silu", *one_pass)

    projections = {
        "ours": project(gdn_projection.gdn_projection),
        "unfused": project(gdn_projection.unfused),
        "floor": lambda: read_floor.reader(size, device),
    }
    norm_bytes = 2 * _HEAD * (2 * value_heads + 1)
    norms = {"ours": normalize(gated_norm.gated_norm)}
    if baselines.installed():
        norms["unfused"] = normalize(baselines.routed_norm(), False)
    norms["floor"] = lambda: read_floor.reader(norm_bytes, device)
    return timing.Report(
        [
            timing.timed_row("projection M=1", projections, size),
            timing.timed_row(f"norm {value_heads} x {_HEAD}", norms, norm_bytes),
        ]
    )
