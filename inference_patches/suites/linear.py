"""The weight-only linears, at the shapes of one TP4 rank of Qwen3.8-27B."""

import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from inference_patches.formats.quantize import pack
from inference_patches.formats.stored_linear import Stored
from inference_patches.ops import linear, read_floor
from inference_patches.suites import baselines
from inference_patches.suites.support import timing
from inference_patches.suites.support.checks import Check, GuardedOutput, close_to_fp64, same_bits
from inference_patches.suites.support.weights import exact_weight, random_activations, random_stored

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
}
_BATCHES = (8, 16, 32, 64, 65, 128, 256)
_TOKENS = (1, 2, 8, 9, 17, 65, linear.MAX_KERNEL_TOKENS, linear.MAX_KERNEL_TOKENS + 1)
_MAX_VERIFIED_ROWS = {"cuda": 12288, "cpu": 264}  # FP64 must fit a busy card, and a CPU's patience
_KERNEL_LIMIT, _PREFILL_LIMIT = 1.5, 2.5  # prefill rounds its weights too


def _check_layer(name: str, stored: Stored, device: torch.device) -> Iterator[Check]:
    weight, exact = pack(stored), exact_weight(stored)
    for tokens in _TOKENS:
        x = random_activations(tokens, weight.columns, device)
        out = GuardedOutput(tokens, weight.rows, device)
        linear.linear_into(out.target(), x, weight)
        limit = _KERNEL_LIMIT if tokens <= linear.MAX_KERNEL_TOKENS else _PREFILL_LIMIT
        yield close_to_fp64(f"{name} M={tokens}", out.result(), x.double() @ exact.T, limit)


def _check_every_code(device: torch.device) -> Iterator[Check]:
    """One-hot inputs read each weight back, which must be exact on every route."""
    finite = torch.arange(256, dtype=torch.uint8, device=device)
    finite = finite[finite % 128 != 127].view(torch.float8_e4m3fn)[:, None]
    nibbles = torch.arange(0x10, 0x100, 0x22, dtype=torch.uint8, device=device)
    one = torch.ones(1, device=device)
    cases: dict[str, Stored] = {
        "every FP8 code": {"weight": finite.repeat(1, 16), "weight_scale": one},
        "every NVFP4 code and scale": {
            "weight_packed": nibbles.repeat(len(finite), 1),
            "weight_scale": finite,
            "weight_global_scale": one,
        },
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
    size = sum(tensor.nbytes for tensor in stored.values())
    x = random_activations(tokens, columns, device)
    contenders: dict[str, Callable[[], timing.Call]] = {
        "ours": lambda: partial(linear.linear, x, pack(stored)),
        "marlin": lambda: partial(baselines.marlin(stored, columns), x),
        "cublas": lambda: partial(torch.mm, x, random_activations(rows, columns, device).T),
        "floor": lambda: read_floor.reader(size, device),
    }
    if not baselines.has_marlin(device):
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
    moved = sum(tensor.nbytes for tensor in stored.values()) + 2 * rows * columns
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
    return report
