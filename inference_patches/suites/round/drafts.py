"""What a round costs on the proxy. Its drafts are all but never right, which costs the same."""

import dataclasses
import statistics
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from inference_patches import envs
from inference_patches.plan import speculation
from inference_patches.serving.arguments import words_of
from inference_patches.suites.round import turn
from inference_patches.suites.support import profile, proxy
from inference_patches.suites.support.timing import Report
from inference_patches.synthetic.shapes import DRAFTER_PROXY, RANK_PROXY

if TYPE_CHECKING:
    from inference_patches.serving.server import Server

_SHORT, _LONG = 1024, 128 * 1024
_NEW_TOKENS = 600  # after a long prompt the API server is busy for a second
_RUNS = 3
_CACHE_BYTES, _WEIGHT_BYTES = 3 << 30, 8 << 30
_ARGUMENTS = (
    *(f"--max-model-len={_LONG + _SHORT}", "--max-num-seqs=4", "--max-num-batched-tokens=4096"),
    *("--enable-prefix-caching", "--enable-prompt-tokens-details"),
    "--distributed-executor-backend=mp",  # as at TP4, the scheduler has a process of its own
)
# By case: its server, and the length of its prompt.
_CASES = {
    **{name: (name, _SHORT) for name in ("plain", "3 drafts", "7 drafts", "DFlash2")},
    "7 drafts at 128K": ("7 drafts", _LONG),
}


def round_us(server: "Server", prompt_tokens: int, new_tokens: int = _NEW_TOKENS) -> float:
    earlier = server.drafted()
    per_token = proxy.time_request(server, prompt_tokens, new_tokens).per_token_us
    return per_token * server.drafted().tokens_a_round(earlier)


def _contenders(scratch: Path) -> dict[str, proxy.Contender]:
    choices = {"plain": "off", "3 drafts": "mtp:3", "7 drafts": "mtp:7"}
    choices["DFlash2"] = f"dflash2:{scratch}/draft"
    contenders = {}
    for name, typed in choices.items():
        config = speculation.tuned(speculation.read(typed))
        words = words_of({"speculative_config": config} if config else {})
        contenders[name] = proxy.Contender(
            proxy.with_only(envs.ANY_DEVICE, envs.DECODE_FUSED),
            [*_ARGUMENTS, *words, profile.argument(scratch / name)],
        )
    return contenders


def _rows(name: str, server: "Server", scratch: Path, notes: list[str]) -> list[dict[str, Any]]:
    lengths = {case: length for case, (owner, length) in _CASES.items() if owner == name}
    times = {
        case: statistics.median(round_us(server, length) for _ in range(_RUNS))
        for case, length in lengths.items()
    }
    rows = []
    for case, length in lengths.items():
        kernels = profile.measure(server, scratch / name, length)
        busy = round(sum(kernel.microseconds for kernel in kernels))
        rows.append({"case": case, "ours_us": round(times[case]), "in_kernels_us": busy})
        notes += ["", f"{case}:", profile.table(kernels)]
    return rows


def time_the_proxy(device: torch.device) -> Report:
    # Needs vLLM's dependencies, which the other suites can do without.
    from inference_patches.synthetic.drafter import write_drafter

    rounds: list[dict[str, Any]] = []
    profiles: list[str] = []
    with proxy.checkpoint(device, dataclasses.replace(RANK_PROXY, has_draft_layer=True)) as folder:
        write_drafter(folder.with_name("draft"), DRAFTER_PROXY, RANK_PROXY, device)
        contenders = _contenders(folder.parent)
        for servers in proxy.rounds(folder, contenders, _CACHE_BYTES, device, _WEIGHT_BYTES):
            for name, server in servers.items():
                print(f"Timing {name}.", file=sys.stderr)
                if name == "plain":
                    turns = turn.measure(server)
                rounds += _rows(name, server, folder.parent, profiles)
    rounds.sort(key=lambda row: list(_CASES).index(row["case"]))
    return Report(rounds + turns.rows, turns.notes + profiles)
