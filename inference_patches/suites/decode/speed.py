"""Each fusion of one token beside its unfused operators, for one TP4 rank of the 27B model."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from inference_patches.formats.quantize import pack
from inference_patches.ops import (
    all_reduce,
    fused_add_rms_norm,
    fused_linear,
    gdn_core,
    gdn_projection,
    linear,
    rotary,
)
from inference_patches.runtime.ranks.peer_channel import MAX_RANKS
from inference_patches.runtime.ranks.topology import Link, Wiring
from inference_patches.suites.decode import samples, speculation
from inference_patches.suites.linear import LAYERS
from inference_patches.suites.support import teams, timing
from inference_patches.suites.support.weights import random_stored, stored_bytes

_SMALL = 3_000_000  # as a size of weights: the most copies take turns


def _row(case: str, make_call: Callable[[bool], timing.Call], size: int) -> dict[str, Any]:
    contenders = {"ours": partial(make_call, True), "unfused": partial(make_call, False)}
    return timing.timed_row(case, dict(contenders), size)


def _linear_row(case: str, name: str, device: torch.device) -> dict[str, Any]:
    stored = random_stored(*LAYERS[name], device)

    def make_call(fused: bool) -> timing.Call:
        (x, norm), weight = samples.norm_sample(1, samples.HIDDEN, device), pack(stored)
        if name != "qkvz":
            run = fused_linear.fused_linear if fused else fused_linear.unfused
            return partial(run, x, norm, weight, name == "gate_up")
        ba = pack(random_stored("fp16", 24, samples.HIDDEN, device))
        if fused:
            return partial(gdn_projection.project_stream, x, norm, weight, ba)
        return lambda: [
            linear.linear(normed, each)
            for normed in fused_add_rms_norm.fused_add_rms_norm(x, norm)[:1]
            for each in (weight, ba)
        ]

    return _row(case, make_call, stored_bytes(stored))


def _gdn_call(device: torch.device, fused: bool) -> timing.Call:
    inputs = samples.gdn_sample([1], device)
    step_into = gdn_core.step_into if fused else gdn_core.unfused_step_into
    return partial(step_into, inputs.norm.z.clone(), *inputs)


def _rotary_call(device: torch.device, fused: bool) -> timing.Call:
    inputs = samples.rotary_sample(1, device)
    out = rotary.allocate(inputs.projected, inputs.cache)
    return partial(rotary.apply_into, out, *inputs, fused)


def _all_reduce_row(case: str, tokens: int, link: Link, device: torch.device) -> dict[str, Any]:
    def make_call(fused: bool) -> timing.Call:
        x, norm = samples.norm_sample(tokens, samples.HIDDEN, device)
        out, total = fused_add_rms_norm.Normed(*fused_add_rms_norm.allocate(x)), torch.empty_like(x)

        def unfused() -> None:
            all_reduce.reduce_into(total, x, channel)
            fused_add_rms_norm.norm_into(out, total, norm)

        return partial(all_reduce.reduce_and_norm_into, out, x, norm, channel) if fused else unfused

    with teams.echoing(device, Wiring.uniform(MAX_RANKS, link)) as channel:
        return _row(case, make_call, _SMALL)


def bench(device: torch.device) -> timing.Report:
    samples.prepare(device)
    all_reduce.prepare(device)
    rows = [
        _linear_row("norm + qkvz + b/a", "qkvz", device),
        _linear_row("norm + qkv", "qkv", device),
        _linear_row("norm + gate_up + SiLU", "gate_up", device),
        _row("convolution + recurrence + norm", partial(_gdn_call, device), _SMALL),
        _row("Q/K norm + RoPE + write", partial(_rotary_call, device), _SMALL),
        _all_reduce_row("all-reduce + norm", 1, Link.NVLINK, device),
        _all_reduce_row("all-reduce + norm M=8", 8, Link.NVLINK, device),
        _all_reduce_row("all-reduce + norm, host memory", 1, Link.HOST, device),
        *speculation.timed_rows(device),
    ]
    note = (
        "The all-reduce's rank receives its own values, so no NVLink latency is in it. In host "
        "memory they cross the PCIe bus both ways."
    )
    return timing.Report(rows, [note])
