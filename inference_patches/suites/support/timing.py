"""Kernel times from CUDA graph replays, over enough distinct weights to keep L2 cold."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

Call = Callable[[], object]
_ROTATION_BYTES = 600e6
_MAX_CALLS = 200
_REPLAYS = 25
# Replays just after gigabytes were allocated and freed are up to a sixth slower.
SETTLING_SECONDS = 0.3


@dataclass
class Report:
    """What a suite's `bench` returns. A row is {"case": ..., "ours_us": ..., "PEER_us": ...}."""

    rows: list[dict[str, Any]]
    notes: list[str] = field(default_factory=list)


def capture(*calls: Call) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    return graph


def median_microseconds(replay: Call) -> float:
    """On the current stream. Makes a fixed number of replays, so that ranks stay in step."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(_REPLAYS + 1)]
    for event in events:
        replay()
        event.record()
    torch.cuda.synchronize()
    return 1000 * statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:]))


def microseconds_per_replay(replay: Call) -> float:
    settled = time.monotonic() + SETTLING_SECONDS
    while time.monotonic() < settled:
        replay()
        torch.cuda.synchronize()
    return median_microseconds(replay)


def microseconds_per_call(make_call: Callable[[], Call], weight_bytes: int) -> float:
    """`make_call` returns a call on a fresh copy of the weights."""
    copies = min(_MAX_CALLS, max(2, round(_ROTATION_BYTES / weight_bytes)))
    calls = [make_call() for _ in range(copies)]
    for call in calls:  # whatever compiles, allocates or reads back does so outside the capture
        call()
    return microseconds_per_replay(capture(*calls).replay) / copies


def timed_row(
    case: str, contenders: Mapping[str, Callable[[], Call]], weight_bytes: int
) -> dict[str, Any]:
    return {"case": case} | {
        f"{name}_us": round(microseconds_per_call(make_call, weight_bytes), 2)
        for name, make_call in contenders.items()
    }
