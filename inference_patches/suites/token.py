"""One decoded token of the rank twin, through the server: one TP4 rank's work, no all-reduce."""

import re
import statistics
from pathlib import Path

import torch

from inference_patches import envs
from inference_patches.hosts.vllm import peers
from inference_patches.suites.support import twin
from inference_patches.suites.support.timing import Report

_PROMPT_TOKENS, _RUNS = 1024, 3
_CACHE_BYTES = 500_000_000
_STEADY_SPREAD = 0.01
_ARGUMENTS = ("--max-model-len=2048", "--max-num-batched-tokens=2048")


def _contenders(device: torch.device) -> dict[str, twin.Contender]:
    environments = {
        "ours": twin.with_only(*twin.FUSED),
        "unfused": twin.with_only(envs.ANY_DEVICE, envs.QUANT_LINEAR),
    }
    if peers.has_marlin(device):
        environments["marlin"] = twin.with_only() | peers.MARLIN_ENVIRONMENT
    return {name: twin.Contender(env, _ARGUMENTS) for name, env in environments.items()}


def _memory_note(report: str, checkpoint: Path) -> str:
    stored = sum(file.stat().st_size for file in checkpoint.glob("*.safetensors")) / 2**20
    weights, workspace = map(float, re.findall(r"([\d.]+) MiB", report))
    return (
        f"Loaded weights: {weights:.0f} MiB, {weights / stored - 1:+.2%} against the checkpoint's "
        f"{stored:.0f} MiB, plus a workspace of {workspace:.0f} MiB."
    )


def bench(device: torch.device) -> Report:
    contenders, notes = _contenders(device), []
    times: dict[str, list[float]] = {name: [] for name in contenders}
    with twin.checkpoint(device) as folder:
        for servers in twin.rounds(folder, contenders, _CACHE_BYTES, device):
            # In turns, so that a drift of the clock or the heat touches all alike.
            for name in list(servers) * _RUNS:
                times[name].append(twin.time_request(servers[name], _PROMPT_TOKENS).per_token_us)
            if "ours" in servers:
                (report,) = servers["ours"].route_reports()
                notes += [report, _memory_note(report, folder)]
    return summarize(times, notes)


def summarize(times: dict[str, list[float]], notes: list[str]) -> Report:
    medians = {f"{name}_us": round(statistics.median(runs), 1) for name, runs in times.items()}
    lines = [f"{name}: {', '.join(f'{t:.0f}' for t in runs)} µs" for name, runs in times.items()]
    spread = max(max(runs) / min(runs) - 1 for runs in times.values())
    if spread > _STEADY_SPREAD:
        lines.append(
            f"Runs of one server differ by {spread:.1%}, so smaller differences between servers "
            "mean nothing. The CPU may be busy."
        )
    return Report([{"case": "1 client", **medians}], notes + lines)
