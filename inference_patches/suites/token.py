"""One decoded token of the rank twin, through the server: one TP4 rank's work, no all-reduce."""

import contextlib
import random
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from inference_patches import envs
from inference_patches.checkpoints.shapes import RANK_TWIN
from inference_patches.errors import SetupError
from inference_patches.hosts.vllm import launch, peers
from inference_patches.suites.support.timing import Report

if TYPE_CHECKING:
    from inference_patches.hosts.vllm.server import Server

_PROMPT_TOKENS, _OUTPUT_TOKENS, _RUNS = 1024, 256, 3
_SERVER_BYTES = 10 << 30
_STEADY_SPREAD = 0.01
# Attention and GDN prefill are what a V100 gets, on every card and for every contender.
_ARGUMENTS = (
    "--dtype=float16",
    "--language-model-only",
    "--attention-backend=TRITON_ATTN",
    "--gdn-prefill-backend=triton",
    "--max-model-len=2048",
    "--max-num-batched-tokens=2048",
    "--max-num-seqs=1",
    "--kv-cache-memory-bytes=500000000",
    "--gpu-memory-utilization=0.05",  # only a check of free memory, since the cache size is given
)


def _environments(device: torch.device) -> dict[str, dict[str, str]]:
    def with_only(*on: envs.Flag) -> dict[str, str]:
        return {flag.name: str(int(flag in on)) for flag in envs.VLLM_FLAGS}

    unfused = (envs.ANY_DEVICE, envs.QUANT_LINEAR)
    environments = {
        "ours": with_only(*unfused, envs.GDN_RMSNORM_ONEPASS, envs.GDN_QPN8_BA_SPLIT),
        "unfused": with_only(*unfused),
    }
    if peers.has_marlin(device):
        environments["marlin"] = with_only() | peers.MARLIN_ENVIRONMENT
    return environments


def _microseconds_per_token(server: "Server") -> float:
    """From the first token's arrival to the last's, which leaves prefill out."""
    events = server.stream(
        "/v1/completions",
        prompt=random.Random(0).choices(range(RANK_TWIN.vocabulary // 2), k=_PROMPT_TOKENS),
        max_tokens=_OUTPUT_TOKENS,
        temperature=0,
        ignore_eos=True,
        return_token_ids=True,
    )
    arrivals = [(time.perf_counter(), len(event["choices"][0]["token_ids"])) for event in events]
    times, counts = zip(*arrivals, strict=True)
    if sum(counts) != _OUTPUT_TOKENS:
        raise SetupError(f"The server sent {sum(counts)} of {_OUTPUT_TOKENS} tokens.")
    return float(1e6 * (times[-1] - times[0]) / sum(counts[1:]))


def _memory_note(server: "Server", checkpoint: Path) -> str:
    stored = sum(file.stat().st_size for file in checkpoint.glob("*.safetensors")) / 2**20
    weights, workspace = map(float, re.findall(r"([\d.]+) MiB", server.route_reports()[0]))
    return (
        f"Loaded weights: {weights:.0f} MiB, {weights / stored - 1:+.2%} against the checkpoint's "
        f"{stored:.0f} MiB, plus a workspace of {workspace:.0f} MiB."
    )


def bench(device: torch.device) -> Report:
    launch.require_plugin()
    # These need vLLM's dependencies, which the other suites can do without.
    from inference_patches.checkpoints.writer import write_checkpoint
    from inference_patches.hosts.vllm.server import Server

    waiting = _environments(device)
    times: dict[str, list[float]] = {name: [] for name in waiting}
    notes = []
    with tempfile.TemporaryDirectory(prefix="inference-patches-") as scratch:
        checkpoint = Path(scratch, "twin")
        print(f"Writing 6 GB of random weights to {scratch}.", file=sys.stderr)
        write_checkpoint(checkpoint, RANK_TWIN, device=device)
        torch.cuda.empty_cache()
        command = [*launch.vllm_serve(), str(checkpoint), *_ARGUMENTS]
        side_by_side = max(1, torch.cuda.mem_get_info(device)[0] // _SERVER_BYTES)

        while names := list(waiting)[:side_by_side]:
            print(f"Starting {', '.join(names)}, which takes minutes.", file=sys.stderr)
            with contextlib.ExitStack() as running:
                servers = {
                    name: running.enter_context(
                        Server(command, waiting.pop(name), Path(scratch, f"{name}.log"))
                    )
                    for name in names
                }
                for server in servers.values():
                    _microseconds_per_token(server.wait_until_ready())  # a warm-up
                # In turns, so that a drift of the clock or the heat touches all alike.
                for name in names * _RUNS:
                    times[name].append(_microseconds_per_token(servers[name]))
                if "ours" in servers:
                    notes += servers["ours"].route_reports()
                    notes.append(_memory_note(servers["ours"], checkpoint))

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
