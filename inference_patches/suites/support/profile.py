"""The kernels of one decode step, from a trace of vLLM's own profiler."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tabulate import tabulate

from inference_patches.suites.support import proxy

if TYPE_CHECKING:
    from inference_patches.serving.server import Server

_PROMPT_TOKENS, _STEPS = 1024, 24  # of which the last so many count
_NAME_WIDTH = 60


class Kernel(NamedTuple):
    name: str
    launches: float
    microseconds: float


def argument(folder: Path) -> str:
    off = ("with_stack", "use_gzip", "dump_cuda_time_total")
    settings: dict[str, Any] = {f"torch_profiler_{name}": False for name in off}
    settings |= {"profiler": "torch", "torch_profiler_dir": str(folder), "ignore_frontend": True}
    return f"--profiler-config={json.dumps(settings)}"


def per_step(events: Sequence[dict[str, Any]]) -> list[Kernel]:
    """All from one launch of the busiest graph to the next, so with the head and the sampler."""
    kernels = [event for event in events if event.get("cat") == "kernel"]
    starts = defaultdict(list)  # a graph's kernels share their launch's id
    for event in kernels:
        starts[event["args"]["correlation"]].append(event["ts"])
    sizes = Counter(len(times) for times in starts.values() if len(times) > 1)
    busiest = max(sizes, key=lambda size: size * sizes[size], default=0)
    steps = sorted(min(times) for times in starts.values() if len(times) == busiest)[-_STEPS:]
    if len(steps) < 2:
        return []
    launches: Counter[str] = Counter()
    times: Counter[str] = Counter()
    for event in kernels:
        if steps[0] <= event["ts"] < steps[-1]:
            name = re.sub(r"^void |\(anonymous namespace\)::|at::native::", "", event["name"])
            launches[name[:_NAME_WIDTH]] += 1
            times[name[:_NAME_WIDTH]] += event["dur"]
    count = len(steps) - 1
    return [Kernel(name, launches[name] / count, t / count) for name, t in times.most_common()]


def measure(
    server: "Server",
    folder: Path,
    prompt_tokens: int = _PROMPT_TOKENS,
    new_tokens: int = _STEPS,
    **fields: Any,
) -> list[Kernel]:
    """Of the first rank. The profiler leaves a server slower, so this comes last."""
    server.send("/start_profile")
    proxy.time_request(server, prompt_tokens, new_tokens, **fields)
    server.send("/stop_profile")
    traces = sorted(folder.glob("*.json"))
    events = json.loads(traces[0].read_bytes())["traceEvents"]
    for trace in traces:  # so that a next measurement finds only its own
        trace.unlink()
    return per_step(events)


def table(kernels: Sequence[Kernel]) -> str:
    total = Kernel("all", sum(k.launches for k in kernels), sum(k.microseconds for k in kernels))
    return tabulate([*kernels, total], ["kernel, per step", "launches", "µs"], floatfmt=".1f")
