"""Decoded tokens through the server: of the single-rank proxy, or of an owner's checkpoint."""

import re
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from inference_patches import envs
from inference_patches.plan import speculation
from inference_patches.serving import launch
from inference_patches.serving.arguments import CommandLine, words_of
from inference_patches.suites.baselines import marlin
from inference_patches.suites.support import owner, profile, proxy
from inference_patches.suites.support.timing import Report
from inference_patches.suites.token import cases, flash_next

if TYPE_CHECKING:
    from inference_patches.serving.server import Server

Rounds = Iterable[Mapping[str, "Server"]]
Times = dict[str, dict[str, list[float]]]  # by case and server

_RUNS = 3
_CACHE_BYTES = 2600 << 20
_STEADY_SPREAD = 0.01
_LIMITS = {"max_model_len": 2048, "max_num_seqs": max(cases.CLIENTS)}
_PROXY_ARGUMENTS = (
    *words_of(_LIMITS),
    proxy.COLD,
    "--max-num-batched-tokens=2048",
    "--distributed-executor-backend=mp",  # as at TP4, the scheduler has a process of its own
    "--cudagraph-capture-sizes",
    *map(str, (1, *cases.CLIENTS)),
)


def _proxy_rounds(folder: Path, scratch: Path, device: torch.device) -> Rounds:
    environments = {
        "ours": proxy.with_only(envs.ANY_DEVICE, envs.DECODE_FUSED),
        "unfused": proxy.with_only(envs.ANY_DEVICE, envs.QUANT_LINEAR, envs.ATTENTION),
        "invariant": proxy.with_only(envs.ANY_DEVICE, envs.DECODE_FUSED, envs.BATCH_INVARIANT),
    }
    if marlin.is_available(device):
        environments["marlin"] = proxy.with_only() | marlin.server_environment()
    contenders = {
        name: proxy.Contender(environment, [*_PROXY_ARGUMENTS, profile.argument(scratch / name)])
        for name, environment in environments.items()
    }
    return proxy.rounds(folder, contenders, _CACHE_BYTES, device)


def _own_rounds(line: CommandLine, scratch: Path) -> Iterator[dict[str, "Server"]]:
    limits = words_of({name: value for name, value in _LIMITS.items() if name not in line.options})
    for name, fusions in (("ours", "on"), ("unfused", "off")):
        words = [*line.words, *limits, profile.argument(scratch / name)]
        if speculation.is_left_to_us(line.options):  # a --speculation comes later, and wins
            words.insert(1, "--speculation=off")
        with owner.serving_with_fusions(words, fusions, scratch) as server:
            cases.alone(server)
            yield {name: server}


def _memory_note(report: str, checkpoint: Path) -> str:
    stored = sum(file.stat().st_size for file in checkpoint.glob("*.safetensors")) / 2**20
    weights, workspace = map(float, re.findall(r"([\d.]+) MiB", report))
    return (
        f"Loaded weights: {weights:.0f} MiB, {weights / stored - 1:+.2%} against the checkpoint's "
        f"{stored:.0f} MiB, plus a workspace of {workspace:.0f} MiB."
    )


def _time(servers: Mapping[str, "Server"], times: Times, notes: list[str]) -> None:
    # In turns, so that a drift of the clock or the heat touches all alike.
    for name in list(servers) * _RUNS:
        for case, time in cases.alone(servers[name]).items():
            times[case].setdefault(name, []).append(time)
    for clients in cases.CLIENTS:
        for name, server in servers.items():
            if shared := cases.in_company(server, clients):
                times[f"{clients} clients"][name] = [shared]
            else:
                notes.append(f"{name} never decoded for {clients} clients at once.")


def _measure(rounds: Rounds, scratch: Path, device: torch.device) -> Report:
    times: Times = defaultdict(dict)
    kernels: dict[str, list[profile.Kernel]] = {}
    notes: list[str] = []
    for servers in rounds:
        print(f"Timing {', '.join(servers)}.", file=sys.stderr)
        if "ours" in servers:
            notes += servers["ours"].route_reports()[:1]
        _time(servers, times, notes)
        kernels |= {name: profile.measure(servers[name], scratch / name) for name in servers}
    report = summarize(times, kernels)
    return Report([*report.rows, cases.top_k_top_p_row(device)], notes + report.notes)


def summarize(times: Times, kernels: Mapping[str, list[profile.Kernel]]) -> Report:
    rows: dict[str, dict[str, Any]] = {
        case: {"case": case} | {f"{n}_us": round(statistics.median(t), 1) for n, t in runs.items()}
        for case, runs in times.items()
    }
    for name, step in kernels.items():
        if step:
            rows[cases.ONE_CLIENT][f"{name}_kernels"] = round(sum(k.launches for k in step))

    runs = times[cases.ONE_CLIENT]
    notes = [f"{name}: {', '.join(f'{t:.0f}' for t in each)} µs" for name, each in runs.items()]
    spread = max(max(each) / min(each) - 1 for each in runs.values())
    if spread > _STEADY_SPREAD:
        notes.append(
            f"Runs of one server differ by {spread:.1%}, so smaller differences between servers "
            "mean nothing. The CPU may be busy."
        )
    if kernels.get("ours"):
        notes += ["", profile.table(kernels["ours"])]
    return Report(list(rows.values()), notes)


def bench(device: torch.device, line: CommandLine | None = None) -> Report:
    """`line` is that of `serve`, for an owner's checkpoint in place of the proxy."""
    launch.require_plugin()
    if line:
        with tempfile.TemporaryDirectory(prefix="inference-patches-") as scratch:
            return _measure(_own_rounds(line, Path(scratch)), Path(scratch), device)
    with proxy.checkpoint(device) as folder:
        report = _measure(_proxy_rounds(folder, folder.parent, device), folder.parent, device)
        report.notes.insert(1, _memory_note(report.notes[0], folder))
    mixture = flash_next.bench(device)
    return Report(report.rows + mixture.rows, report.notes + mixture.notes)
