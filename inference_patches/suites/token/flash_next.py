"""One TP4 rank's token of Flash-Next, with the hyper-connections' flag on and off."""

import statistics
import tempfile
from pathlib import Path
from typing import Any

import torch

from inference_patches import envs
from inference_patches.suites.support import profile, proxy
from inference_patches.suites.support.timing import Report
from inference_patches.synthetic.shapes import FLASH_NEXT_PROXY

_PROMPT_TOKENS, _OUTPUT_TOKENS, _RUNS = 8192, 513, 3
CACHE_BYTES, WEIGHT_BYTES = 1 << 30, 21 << 30
# Dummy weights, since a rank's experts would be 17 GB of files.
ARGUMENTS = (
    *("--load-format=dummy", "--max-model-len=16384", "--max-num-seqs=1"),
    *("--max-num-batched-tokens=4096", proxy.COLD),
    "--distributed-executor-backend=mp",
)
_FLAGS = {
    "ours": proxy.with_only(envs.ANY_DEVICE, envs.DECODE_FUSED, envs.HC_FUSED),
    "hc_off": proxy.with_only(envs.ANY_DEVICE, envs.DECODE_FUSED),
}


def _measure(scratch: Path, device: torch.device) -> Report:
    contenders = {
        name: proxy.Contender(flags, [*ARGUMENTS, profile.argument(scratch / name)])
        for name, flags in _FLAGS.items()
    }
    row: dict[str, Any] = {"case": "Flash-Next, 8K in and 513 out"}
    notes = []
    for servers in proxy.rounds(scratch / "proxy", contenders, CACHE_BYTES, device, WEIGHT_BYTES):
        times: dict[str, list[float]] = {name: [] for name in servers}
        for name in list(servers) * _RUNS:
            events = proxy.arrivals(servers[name], _PROMPT_TOKENS, _OUTPUT_TOKENS)
            times[name].append(proxy.per_token_us(events))
        for name, server in servers.items():
            kernels = profile.measure(server, scratch / name)
            row[f"{name}_us"] = round(statistics.median(times[name]), 1)
            row[f"{name}_kernels"] = round(sum(kernel.launches for kernel in kernels))
            notes.append(f"{name}: {', '.join(f'{time:.0f}' for time in times[name])} µs")
            if name == "ours":
                notes += [*server.route_reports(), "", profile.table(kernels), ""]
    return Report([row], notes)


def fits(device: torch.device) -> bool:
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0] >= WEIGHT_BYTES + CACHE_BYTES + proxy.WORKING_BYTES


def bench(device: torch.device) -> Report:
    from inference_patches.synthetic.writer import write_configs  # needs vLLM's dependencies

    if not fits(device):
        return Report([], ["Flash-Next is left out: it needs 25 GiB."])
    with tempfile.TemporaryDirectory(prefix="inference-patches-") as scratch:
        write_configs(Path(scratch, "proxy"), FLASH_NEXT_PROXY)
        return _measure(Path(scratch), device)
