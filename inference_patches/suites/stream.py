"""The proof on an owner's checkpoint: a stream with the fusions on and off, and with drafts."""

import hashlib
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from inference_patches import envs
from inference_patches.errors import SetupError
from inference_patches.plan import speculation
from inference_patches.serving.arguments import CommandLine
from inference_patches.suites.support import owner

if TYPE_CHECKING:
    from inference_patches.serving.server import Server

_PROMPT_TOKENS, _OUTPUT_TOKENS, _REQUESTS = 1024, 256, 3
_PROMPT = "".join(f"Chapter {n}. The keeper climbed the lighthouse once more. " for n in range(200))
# The model would only go on counting chapters, and every draft would be right.
_QUESTION = "\n\nHere is why lighthouses have lenses, and how those are made:\n"


class Request(NamedTuple):
    feature: str  # fusions or speculation
    setting: str  # on or off
    sha256: str  # of the tokens and their log-probabilities
    tokens_per_second: float


def _tokens(server: "Server", text: str) -> list[int]:
    return list(server.post("/tokenize", prompt=text)["tokens"])


def _stream(server: "Server", prompt: list[int]) -> tuple[str, float]:
    arrivals = server.timed_completion(
        _OUTPUT_TOKENS, prompt=prompt, temperature=1, seed=7, logprobs=0
    )
    sampled = [
        pair
        for _, choice in arrivals
        for pair in zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True)
    ]
    (first_time, first), (last_time, _) = arrivals[0], arrivals[-1]
    speed = (len(sampled) - len(first["token_ids"])) / (last_time - first_time)
    return hashlib.sha256(repr(sampled).encode()).hexdigest(), speed


def _with_and_without_drafts(line: CommandLine, scratch: Path) -> Iterator[Request]:
    """In the invariant mode, where they must be equal. Repeats use the prefix cache."""
    invariant = {envs.BATCH_INVARIANT.name: "1"}
    for setting, words in (("on", []), ("off", speculation.words_to_turn_off(line.options))):
        purpose = f"in the invariant mode with speculation {setting}"
        with owner.serving([*line.words, *words], purpose, scratch, invariant) as server:
            prompt = _tokens(server, _PROMPT)[:_PROMPT_TOKENS] + _tokens(server, _QUESTION)
            for _ in range(_REQUESTS):
                yield Request("speculation", setting, *_stream(server, prompt))
            if setting == "off" and server.drafted().rounds:
                raise SetupError("Speculation stayed on. Give --speculative-config as one JSON.")


def requests(line: CommandLine) -> Iterator[Request]:
    with tempfile.TemporaryDirectory(prefix="inference-patches-") as scratch:
        for fusions in ("on", "off"):
            with owner.serving_with_fusions(line.words, fusions, Path(scratch)) as server:
                reports = "\n".join(server.route_reports())
                print(reports, file=sys.stderr)
                if fusions == "on" and not re.search(r"\d+ (fused|one-pass)", reports):
                    raise SetupError(
                        "No layer takes a fusion here, so there is nothing to compare."
                    )
                prompt = _tokens(server, _PROMPT)[:_PROMPT_TOKENS]
                for _ in range(_REQUESTS):
                    yield Request("fusions", fusions, *_stream(server, prompt))
                speculates = server.drafted().rounds > 0
        if not speculates:
            print("This model is served with no speculation.", file=sys.stderr)
        elif not re.search(r"decoder: \d+ (un)?fused", reports) or "experts:" in reports:
            print("Speculation is not compared: this model has no invariant mode.", file=sys.stderr)
        else:
            yield from _with_and_without_drafts(line, Path(scratch))
