"""What a round costs on the proxy. Each is made to accept the same number of drafts."""

import dataclasses
import statistics
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from inference_patches.plan import depth, speculation
from inference_patches.suites.round import depths, turn
from inference_patches.suites.support import profile, proxy, scripts
from inference_patches.suites.support.timing import Report
from inference_patches.synthetic.shapes import DRAFTER_PROXY, RANK_PROXY

if TYPE_CHECKING:
    from inference_patches.serving.server import Server

_SHORT, _LONG = 1024, 128 * 1024
_ROUNDS, _PROFILED_ROUNDS = 500, 36  # after a long prompt the API server is busy for a second
_RUNS = 3
_CACHE_BYTES, _WEIGHT_BYTES = 4 << 30, 8 << 30
_CONTEXT = _LONG + 8 * 1024


class Case(NamedTuple):
    server: str
    accepted: int  # drafts of each round
    prompt_tokens: int = _SHORT

    def script(self, rounds: int) -> dict[str, Any]:
        """Only the server `default` follows its depth, which is a lookup's."""
        reply, hits = scripts.accepting(self.accepted, rounds)
        return {"new_tokens": len(reply), **scripts.fields(reply, hits, depth=depth.WIDEST)}


CASES = {
    "plain": Case("plain", 0),
    "3 drafts": Case("3 drafts", 2),
    "7 drafts": Case("7 drafts", 4),
    "lookup of 15": Case("default", 12),
    "DFlash2": Case("DFlash2", 4),
    "7 drafts at 128K": Case("7 drafts", 4, _LONG),
    "lookup of 15 at 128K": Case("default", 12, _LONG),
}


def round_us(server: "Server", case: Case, rounds: int = _ROUNDS) -> float:
    events = proxy.arrivals(server, case.prompt_tokens, **case.script(rounds))
    return proxy.per_token_us(events[len(events) // 2 :]) * (1 + case.accepted)


def kernels(server: "Server", case: Case, scratch: Path) -> list[profile.Kernel]:
    script = case.script(_PROFILED_ROUNDS)
    return profile.measure(server, scratch / case.server, case.prompt_tokens, **script)


def contenders(scratch: Path) -> dict[str, proxy.Contender]:
    choices = {"plain": "off", "3 drafts": "mtp:3", "7 drafts": "mtp:7"}
    choices |= {"default": speculation.DEFAULT, "DFlash2": f"dflash2:{scratch}/draft"}
    return {
        name: scripts.contender(
            typed,
            f"--max-model-len={_CONTEXT}",
            profile.argument(scratch / name),
            *(depths.ARGUMENTS if name == "default" else ()),
        )
        for name, typed in choices.items()
    }


def _rows(name: str, server: "Server", scratch: Path, notes: list[str]) -> list[dict[str, Any]]:
    cases = {title: case for title, case in CASES.items() if case.server == name}
    times = {
        title: statistics.median(round_us(server, case) for _ in range(_RUNS))
        for title, case in cases.items()
    }
    rows = []
    for title, case in cases.items():
        launched = kernels(server, case, scratch)
        busy = round(sum(kernel.microseconds for kernel in launched))
        rows.append({"case": title, "ours_us": round(times[title]), "in_kernels_us": busy})
        notes += ["", f"{title}:", profile.table(launched)]
    return rows


def time_the_proxy(device: torch.device) -> Report:
    # Needs vLLM's dependencies, which the other suites can do without.
    from inference_patches.synthetic.drafter import write_drafter

    rounds: list[dict[str, Any]] = []
    profiles: list[str] = []
    with proxy.checkpoint(device, dataclasses.replace(RANK_PROXY, has_draft_layer=True)) as folder:
        write_drafter(folder.with_name("draft"), DRAFTER_PROXY, RANK_PROXY, device)
        chosen = contenders(folder.parent)
        for servers in proxy.rounds(folder, chosen, _CACHE_BYTES, device, _WEIGHT_BYTES):
            for name, server in servers.items():
                print(f"Timing {name}.", file=sys.stderr)
                if name == "plain":
                    turns = turn.measure(server)
                scripts.follow(server)
                if name == "default":
                    adapting = depths.measure(server)
                rounds += _rows(name, server, folder.parent, profiles)
    rounds.sort(key=lambda row: list(CASES).index(row["case"]))
    return Report(rounds + turns.rows + adapting, turns.notes + profiles)
