"""Each kind of speculation on an owner's checkpoint, over an agent's three kinds of work."""

import inspect
import json
import shlex
import statistics
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from inference_patches import envs
from inference_patches.errors import SetupError
from inference_patches.plan import speculation
from inference_patches.serving.arguments import CommandLine
from inference_patches.suites.support import owner
from inference_patches.suites.support.timing import Report

if TYPE_CHECKING:
    from inference_patches.serving.server import Server

_MOST_TOKENS, _FEWEST_TOKENS = 768, 32
_EDITED_LINES = 80  # about what an answer can repeat, and few enough for a context of 4096
_SUFFIX = json.dumps({"method": "suffix", "num_speculative_tokens": 7})
# By name, the arguments of `serve` that choose it.
_CHOICES = {
    **{typed: ["--speculation", typed] for typed in ("mtp", "mtp:3", "mtp:7", "dflash2")},
    "suffix": ["--speculative-config", _SUFFIX],
}
_TASKS = {
    "code": "Write a thread-safe LRU cache in Python whose entries expire, and its tests.",
    "prose": "Write a long essay on how the railways changed the way in which people kept time.",
    "edit": "Rename the class Flag to Switch in this file, and give me the whole file again.\n\n"
    + "".join(inspect.getsourcelines(envs)[0][:_EDITED_LINES]),
}


def _speed(server: "Server", task: str) -> tuple[float, float]:
    """Tokens a second, and tokens a round. The model's own temperature holds, as for a client."""
    earlier = server.drafted()
    events = server.stream(
        "/v1/chat/completions",
        messages=[{"role": "user", "content": task}],
        max_tokens=_MOST_TOKENS,
        min_tokens=_FEWEST_TOKENS,
        seed=7,
        reasoning_effort="none",
        return_token_ids=True,
    )
    counts = (len(event["choices"][0].get("token_ids") or ()) for event in events)
    (first, _), *later = [(time.perf_counter(), count) for count in counts if count]
    speed = sum(count for _, count in later) / (later[-1][0] - first)
    return speed, server.drafted().tokens_a_round(earlier)


def _row(name: str, server: "Server") -> dict[str, Any]:
    server.timed_completion(_FEWEST_TOKENS, prompt="Warm up.")  # which compiles the sampler
    speeds = {task: _speed(server, text) for task, text in _TASKS.items()}
    return {
        "case": name,
        **{f"{task}_tokens_per_s": round(speed, 1) for task, (speed, _) in speeds.items()},
        **{f"{task}_tokens_per_round": round(each, 2) for task, (_, each) in speeds.items()},
    }


def _mean_speed(row: dict[str, Any]) -> float:
    return statistics.geometric_mean(row[f"{task}_tokens_per_s"] for task in _TASKS)


def _choices(line: CommandLine) -> dict[str, list[str]]:
    is_chosen = any(word.startswith("--speculation=") for word in line.words)
    if "--speculation=off" in line.words and speculation.is_left_to_us(line.options):
        return {"off": []}
    others = (
        _CHOICES if speculation.is_left_to_us(line.options) and not is_chosen else {"yours": []}
    )
    return {"off": speculation.words_to_turn_off(line.options), **others}


def compare(line: CommandLine) -> Report:
    rows, notes, choices = [], [], _choices(line)
    with tempfile.TemporaryDirectory(prefix="inference-patches-") as scratch:
        for name, words in choices.items():
            purpose = f"with speculation {name}" + (
                " (4 GB to download)" if name == "dflash2" else ""
            )
            try:
                with owner.serving([*line.words, *words], purpose, Path(scratch), {}) as server:
                    rows.append(_row(name, server))
            except SetupError as error:
                if name == "off":
                    raise
                cause = str(error).splitlines()[-1].removeprefix("inference-patches: ")
                notes.append(f"{name} did not run: {cause}")
    best = max(rows, key=_mean_speed)
    gain, words = _mean_speed(best) / _mean_speed(rows[0]), choices[best["case"]]
    how = f": `serve MODEL {shlex.join(words)}`" if words else ""
    notes.append(f"The best is {best['case']}, at {gain:.2f}x the speed of plain decoding{how}.")
    return Report(rows, notes)
