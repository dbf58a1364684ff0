"""The proof on an owner's checkpoint: one sampled stream, with the fusions on and off."""

import contextlib
import hashlib
import re
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from inference_patches import envs
from inference_patches.errors import SetupError
from inference_patches.serving import launch

if TYPE_CHECKING:
    from inference_patches.serving.server import Server

_PROMPT_TOKENS, _OUTPUT_TOKENS, _REQUESTS = 1024, 256, 3
_FUSIONS = (envs.GDN_RMSNORM_ONEPASS, envs.GDN_QPN8_BA_SPLIT, envs.DECODE_FUSED)
_PROMPT = "".join(f"Chapter {n}. The keeper climbed the lighthouse once more. " for n in range(200))


class Request(NamedTuple):
    fusions: str  # on or off
    sha256: str  # of the tokens and their log-probabilities
    tokens_per_second: float


def _request(server: "Server", fusions: str) -> Request:
    prompt = server.post("/tokenize", prompt=_PROMPT)["tokens"][:_PROMPT_TOKENS]
    arrivals = server.timed_completion(
        _OUTPUT_TOKENS, prompt=prompt, temperature=1.0, seed=7, logprobs=0
    )
    sampled = [
        pair
        for _, choice in arrivals
        for pair in zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True)
    ]
    (first_time, first), (last_time, _) = arrivals[0], arrivals[-1]
    speed = (len(sampled) - len(first["token_ids"])) / (last_time - first_time)
    return Request(fusions, hashlib.sha256(repr(sampled).encode()).hexdigest(), speed)


@contextlib.contextmanager
def serving(
    arguments: Sequence[str],
    fusions: str,
    scratch: Path,
    environment: Mapping[str, str] | None = None,
) -> Iterator["Server"]:
    """`arguments` are those of `serve`. Run one such server at a time: each may fill the cards."""
    launch.require_plugin()
    from inference_patches.serving.server import Server  # needs vLLM's dependencies

    # With no cached prefix, each request does all its work anew.
    command = [sys.executable, "-m", "inference_patches", "serve", *arguments]
    command.append("--no-enable-prefix-caching")
    print(f"Starting with the fusions {fusions}, which takes minutes.", file=sys.stderr)
    flags = dict.fromkeys((flag.name for flag in _FUSIONS), fusions)
    with Server(command, {**flags, **(environment or {})}, scratch / "log", Path.cwd()) as server:
        yield server.wait_until_ready()


def requests(arguments: Sequence[str]) -> Iterator[Request]:
    with tempfile.TemporaryDirectory(prefix="inference-patches-") as scratch:
        for fusions in ("on", "off"):
            with serving(arguments, fusions, Path(scratch)) as server:
                reports = server.route_reports()
                print(*reports, sep="\n", file=sys.stderr)
                if fusions == "on" and not re.search(r"\d+ (fused|one-pass)", " ".join(reports)):
                    raise SetupError(
                        "No layer takes a fusion here, so there is nothing to compare."
                    )
                for _ in range(_REQUESTS):
                    yield _request(server, fusions)
