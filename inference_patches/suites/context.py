"""The single-rank proxy at long context, with an E4M3 cache, beside sm_70 Triton attention."""

import statistics
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from inference_patches import envs
from inference_patches.runtime import devices
from inference_patches.suites.support import proxy
from inference_patches.suites.support.timing import Report
from inference_patches.synthetic.shapes import RANK_PROXY

if TYPE_CHECKING:
    from inference_patches.serving.server import Server

_K = 1024
_STAGES = ("prefill", "decode")  # in the order of a Timing
# After a long prompt the API server is busy for a second, and then sends many tokens at once.
_OUTPUT_TOKENS = 1000
_CACHE_BYTES = 2400 << 20
_LONGEST_FOR_TRITON = 32 * _K  # 128K would take it minutes
# The prompt's length, and how often it is timed.
_PROMPTS = {_K: 3, 32 * _K: 1, 128 * _K: 1, RANK_PROXY.context: 1}


def _contenders(scratch: Path) -> dict[str, proxy.Contender]:
    shared = [
        "--worker-cls=inference_patches.suites.baselines.volta_worker.VoltaTritonWorker",
        proxy.COLD,
        "--max-num-seqs=1",
        "--max-num-batched-tokens=4096",  # as `serve` chooses for four 32 GB cards
    ]
    # A V100 must never load these kernels, which bear its name and hold another card's code.
    caches = {"TRITON_CACHE_DIR": str(scratch / "triton"), "VLLM_CACHE_ROOT": str(scratch / "vllm")}
    return {
        "ours": proxy.Contender(
            proxy.with_only(envs.ANY_DEVICE, envs.DECODE_FUSED) | caches,
            [*shared, "--kv-cache-dtype=fp8_e4m3"],
        ),
        "triton": proxy.Contender(
            proxy.with_only(envs.ANY_DEVICE, envs.GDN_RMSNORM_ONEPASS, envs.GDN_QPN8_BA_SPLIT)
            | caches,
            [*shared, f"--max-model-len={_LONGEST_FOR_TRITON + _K}"],
        ),
    }


def _times(server: "Server", longest: int) -> dict[str, int]:
    """By case."""
    proxy.time_request(server, 5 * _K, 2)  # the first chunk after another loads kernels
    times = {}
    for length in (length for length in _PROMPTS if length <= longest):
        prompt = min(length, RANK_PROXY.context - _OUTPUT_TOKENS)
        runs = [proxy.time_request(server, prompt, _OUTPUT_TOKENS) for _ in range(_PROMPTS[length])]
        for stage, values in zip(_STAGES, zip(*runs, strict=True), strict=True):
            times[f"{stage} {length // _K}K"] = round(statistics.median(values))
    return times


def bench(device: torch.device) -> Report:
    cases = [f"{stage} {length // _K}K" for stage in _STAGES for length in _PROMPTS]
    rows: dict[str, dict[str, Any]] = {case: {"case": case} for case in cases}
    with proxy.checkpoint(device) as folder:
        for servers in proxy.rounds(folder, _contenders(folder.parent), _CACHE_BYTES, device):
            for name, server in servers.items():
                longest = _LONGEST_FOR_TRITON if name == "triton" else RANK_PROXY.context
                for case, time in _times(server, longest).items():
                    rows[case][f"{name}_us"] = time
    kept = rows["decode 1K"]["ours_us"] / rows["decode 128K"]["ours_us"]
    notes = [
        "Prefill is the time to a cold prompt's first token, and decode that of a later token.",
        f"At 128K, decode keeps {kept:.0%} of its speed at 1K.",
    ]
    if not devices.is_real_volta(device):
        notes.append("Prefill runs this card's cuBLAS kernels, not those for a V100.")
    return Report(list(rows.values()), notes)
