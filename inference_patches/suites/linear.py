"""The weight-only linears, at the shapes of one TP4 rank of Qwen3.8-27B."""

import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from inference_patches.formats.quantize import Integers, pack
from inference_patches.formats.stored_linear import Stored
from inference_patches.ops import linear, read_floor
from inference_patches.suites.baselines import marlin
from inference_patches.suites.support import timing
from inference_patches.suites.support.checks import Check, GuardedOutput, close_to_fp64, same_bits
from inference_patches.suites.support.weights import (
    INTEGER_KINDS,
    exact_weight,
    random_activations,
    random_stored,
    stored_bytes,
)

# Format, N and K.
LAYERS = {
    "qkvz": ("fp8", 4096, 5120),
    "out": ("fp8", 5120, 1536),
    "qkv": ("fp8", 3584, 5120),
    "gate_up": ("nvfp4", 8704, 5120),
    "down": ("nvfp4", 5120, 4352),
    "lm_head": ("fp8", 62080, 5120),
}
_EDGE_CASES = {
    "b/a": ("fp16", 24, 5120),
    "ragged fp8": ("fp8", 1030, 232),
    "block fp8": ("fp8_block", 4096, 5120),
    "ragged block fp8": ("fp8_block", 1030, 232),
    "ragged nvfp4": ("nvfp4", 1030, 48),
    "wide nvfp4": ("nvfp4", 136, 17408),
    "gate_up int4": ("int4", 8704, 5120),
    "wide int4": ("int4", 136, 17408),
    "qkvz int8": ("int8", 4096, 5120),
    **{f"ragged {kind}": (kind, 1030, 232) for kind in INTEGER_KINDS},
}
# By tokens, the geometric mean of Marlin's time over ours that INT4 should reach.
_INT4_TARGETS = {1: 1.4, 8: 1.2, 16: 1.0, 32: 1.0}
_BATCHES = (8, 16, 32, 64, 65, 128, 256)
_TOKENS = (1, 2, 8, 9, 17, 65, linear.MAX_KERNEL_TOKENS, linear.MAX_KERNEL_TOKENS + 1)
_MAX_VERIFIED_ROWS = {"cuda": 12288, "cpu": 264}  # FP64 must fit a busy card, and a CPU's patience
_KERNEL_LIMIT, _PREFILL_LIMIT = 1.5, 2.5  # prefill rounds its weights too


def _check_layer(name: str, stored: Stored | Integers, device: torch.device) -> Iterator[Check]:
    weight, exact = pack(stored), exact_weight(stored)
    for tokens in _TOKENS:
        x = random_activations(tokens, weight.columns, device)
        out = GuardedOutput(tokens, weight.rows, device)
        linear.linear_into(out.target(), x, weight)
        limit = _KERNEL_LIMIT if tokens <= linear.MAX_KERNEL_TOKENS else _PREFILL_LIMIT
        yield close_to_fp64(f"{name} M={tokens}", out.result(), x.double() @ exact.T, limit)


def _every_integer(bits: int, device: torch.device) -> Integers:
    """A row has 16 consecutive codes and one zero point."""
    codes = torch.arange(2**bits, device=device).byte().view(-1, 16).repeat(2**bits, 1)
    zeros = torch.arange(2**bits, device=device).byte().repeat_interleave(2**bits // 16)[:, None]
    codes = codes[:, 0::2] + 16 * codes[:, 1::2] if bits == 4 else codes
    return Integers(bits, codes, torch.ones_like(zeros, dtype=torch.float16), zeros, 16)


def _check_every_code(device: torch.device) -> Iterator[Check]:
    """One-hot inputs read each weight back, which must be exact on every route."""
    finite = torch.arange(256, dtype=torch.uint8, device=device)
    finite = finite[finite % 128 != 127].view(torch.float8_e4m3fn)[:, None]
    nibbles = torch.arange(0x10, 0x100, 0x22, dtype=torch.uint8, device=device)
    one = torch.ones(1, device=device)
    cases: dict[str, Stored | Integers] = {
        "every FP8 code": {"weight": finite.repeat(1, 16), "weight_scale": one},
        "every NVFP4 code and scale": {
            "weight_packed": nibbles.repeat(len(finite), 1),
            "weight_scale": finite,
            "weight_global_scale": one,
        },
        **{f"every INT{bits} code and zero point": _every_integer(bits, device) for bits in (4, 8)},
    }
    x = torch.eye(16, dtype=torch.float16, device=device).repeat(
        linear.MAX_KERNEL_TOKENS // 16 + 1, 1
    )
    for name, stored in cases.items():
        weight = pack(stored)
        exact = (x.double() @ exact_weight(stored).T).half() + 0  # + 0 turns -0 into 0
        for tokens in (1, 16, 80, len(x)):
            out = torch.cat([linear.linear(rows, weight) for rows in x.split(tokens)])
            yield same_bits(f"{name} M={tokens}", [out + 0], [exact])


def verify(device: torch.device) -> Iterator[Check]:
    linear.prepare(device)
    yield from _check_every_code(device)
    for name, (format, rows, columns) in (LAYERS | _EDGE_CASES).items():
        rows = min(rows, _MAX_VERIFIED_ROWS[device.type])
        yield from _check_layer(name, random_stored(format, rows, columns, device), device)


def _bench_layer(name: str, tokens: int, device: torch.device) -> dict[str, Any]:
    format, rows, columns = LAYERS[name]
    stored = random_stored(format, rows, columns, device)
    size = stored_bytes(stored)
    x = random_activations(tokens, columns, device)
    contenders: dict[str, Callable[[], timing.Call]] = {
        "ours": lambda: partial(linear.linear, x, pack(stored)),
        "marlin": lambda: partial(marlin.linear(stored, columns), x),
        "cublas": lambda: partial(torch.mm, x, random_activations(rows, columns, device).T),
        "floor": lambda: read_floor.reader(size, device),
    }
    if not marlin.is_available(device):
        del contenders["marlin"]
    return timing.timed_row(f"{name} M={tokens}", contenders, size)


def _bench_block_scales(name: str, device: torch.device) -> dict[str, Any]:
    _, rows, columns = LAYERS[name]
    x = random_activations(1, columns, device)

    def in_format(format: str) -> Callable[[], timing.Call]:
        stored = random_stored(format, rows, columns, device)
        return lambda: partial(linear.linear, x, pack(stored))

    contenders = {"ours": in_format("fp8_block"), "channel": in_format("fp8")}
    return timing.timed_row(f"{name} block FP8 M=1", contenders, rows * columns)


def _bench_int4_layer(name: str, tokens: int, device: torch.device) -> dict[str, Any]:
    _, rows, columns = LAYERS[name]
    int4, nvfp4 = (random_stored(format, rows, columns, device) for format in ("int4", "nvfp4"))
    x, size = random_activations(tokens, columns, device), stored_bytes(int4)
    contenders: dict[str, Callable[[], timing.Call]] = {
        "ours": lambda: partial(linear.linear, x, pack(int4)),
        "marlin": lambda: partial(marlin.linear(int4, columns), x),
        "nvfp4": lambda: partial(linear.linear, x, pack(nvfp4)),
        "floor": lambda: read_floor.reader(size, device),
    }
    if not marlin.is_available(device):
        del contenders["marlin"]
    return timing.timed_row(f"{name} INT4 M={tokens}", contenders, size)


def _int4_verdicts(tokens: int, rows: list[dict[str, Any]]) -> Iterator[str]:
    def verdict(what: str, ratio: float, target: float) -> str:
        outcome = "met" if ratio >= target else "missed"
        return f"INT4 M={tokens}, {what}: {ratio:.2f} (target {target}, {outcome})"

    if "marlin_us" in rows[0]:
        mean = statistics.geometric_mean(row["marlin_us"] / row["ours_us"] for row in rows)
        yield verdict("geometric mean of marlin / ours", mean, _INT4_TARGETS[tokens])
    yield verdict("lowest nvfp4 / ours", min(row["nvfp4_us"] / row["ours_us"] for row in rows), 1.0)


def _bench_int4(device: torch.device) -> timing.Report:
    """Symmetric, in groups of 128. Such checkpoints keep a 16-bit head."""
    report = timing.Report([])
    for tokens in _INT4_TARGETS:
        rows = [_bench_int4_layer(name, tokens, device) for name in LAYERS if name != "lm_head"]
        report.rows += rows
        report.notes += _int4_verdicts(tokens, rows)
    return report


def _means(tokens: int, rows: list[dict[str, Any]]) -> Iterator[str]:
    for baseline in ("marlin", "floor"):
        if f"{baseline}_us" in rows[0]:
            mean = statistics.geometric_mean(row[f"{baseline}_us"] / row["ours_us"] for row in rows)
            layers = "" if len(rows) == len(LAYERS) else ", without lm_head"
            yield f"M={tokens}, geometric mean of {baseline} / ours{layers}: {mean:.2f}"


def _bench_dequantize(name: str, device: torch.device) -> dict[str, Any]:
    """Beside a copy that moves as many bytes."""
    format, rows, columns = LAYERS[name]
    stored = random_stored(format, rows, columns, device)
    moved = stored_bytes(stored) + 2 * rows * columns
    target = torch.empty(moved // 2, dtype=torch.uint8, device=device)
    contenders: dict[str, Callable[[], timing.Call]] = {
        "ours": lambda: partial(linear.dequantized, pack(stored)),
        "copy": lambda: partial(target.copy_, torch.randint_like(target, 256)),
    }
    return timing.timed_row(f"{name} dequantised", contenders, moved // 2)


def bench(device: torch.device) -> timing.Report:
    linear.prepare(device)
    report = timing.Report([_bench_layer(name, 1, device) for name in LAYERS])
    report.notes += _means(1, report.rows)
    fp8_layers = [name for name in LAYERS if LAYERS[name][0] == "fp8"]
    report.rows += [_bench_block_scales(name, device) for name in fp8_layers]
    for tokens in _BATCHES:
        *layers, head = (_bench_layer(name, tokens, device) for name in LAYERS)
        report.rows += [*layers, head]
        report.notes += _means(tokens, layers)
    report.rows += [_bench_dequantize(name, device) for name in ("qkvz", "gate_up")]
    int4 = _bench_int4(device)
    return timing.Report(report.rows + int4.rows, report.notes + int4.notes)
