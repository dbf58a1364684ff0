"""The rank twin at long context, with an E4M3 cache, beside sm_70 Triton attention."""

import statistics
from pathlib import Path
from typing import Any

import torch

from inference_patches import envs
from inference_patches.checkpoints.shapes import RANK_TWIN
from inference_patches.runtime import devices
from inference_patches.suites.support import twin
from inference_patches.suites.support.timing import Report

_K = 1024
# After a long prompt the API server is busy for a second, and then sends many tokens at once.
_OUTPUT_TOKENS = 1000
_CACHE_BYTES = 2400 << 20
_LONGEST_FOR_TRITON = 32 * _K  # 128K would take it minutes
# The prompt's length, and how often it is timed.
_PROMPTS = {_K: 3, 32 * _K: 1, 128 * _K: 1, RANK_TWIN.context: 1}


def _contenders(scratch: Path) -> dict[str, twin.Contender]:
    shared = [
        "--worker-cls=inference_patches.hosts.vllm.volta_worker.VoltaTritonWorker",
        "--max-num-batched-tokens=4096",  # as `serve` chooses for four 32 GB cards
    ]
    # A V100 must never load these kernels, which bear its name and hold another card's code.
    caches = {"TRITON_CACHE_DIR": str(scratch / "triton"), "VLLM_CACHE_ROOT": str(scratch / "vllm")}
    return {
        "ours": twin.Contender(
            twin.with_only(*twin.FUSED, envs.ATTENTION) | caches,
            [*shared, "--kv-cache-dtype=fp8_e4m3"],
        ),
        "triton": twin.Contender(
            twin.with_only(*twin.FUSED) | caches,
            [*shared, f"--max-model-len={_LONGEST_FOR_TRITON + _K}"],
        ),
    }


def bench(device: torch.device) -> Report:
    cases = [f"{stage} {length // _K}K" for stage in ("prefill", "decode") for length in _PROMPTS]
    rows: dict[str, dict[str, Any]] = {case: {"case": case} for case in cases}
    with twin.checkpoint(device) as folder:
        for servers in twin.rounds(folder, _contenders(folder.parent), _CACHE_BYTES, device):
            for name, server in servers.items():
                twin.time_request(server, 5 * _K, 2)  # the first chunk after another loads kernels
                for length, runs in _PROMPTS.items():
                    if name == "triton" and length > _LONGEST_FOR_TRITON:
                        continue
                    prompt = min(length, RANK_TWIN.context - _OUTPUT_TOKENS)
                    timings = [
                        twin.time_request(server, prompt, _OUTPUT_TOKENS) for _ in range(runs)
                    ]
                    for stage, times in zip(
                        ("prefill", "decode"), zip(*timings, strict=True), strict=True
                    ):
                        rows[f"{stage} {length // _K}K"][f"{name}_us"] = round(
                            statistics.median(times)
                        )
    kept = rows["decode 1K"]["ours_us"] / rows["decode 128K"]["ours_us"]
    notes = [
        "Prefill is the time to a cold prompt's first token, and decode that of a later token.",
        f"At 128K, decode keeps {kept:.0%} of its speed at 1K.",
    ]
    if not devices.is_real_volta(device):
        notes.append("Prefill runs this card's cuBLAS and torch kernels, not those for a V100.")
    return Report(list(rows.values()), notes)
