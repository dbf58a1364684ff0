"""Servers of the single-rank proxy: one TP4 rank's work of Qwen3.8-27B, with no all-reduce."""

import contextlib
import random
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from inference_patches import envs
from inference_patches.serving import launch
from inference_patches.synthetic.shapes import RANK_PROXY, ModelShape

if TYPE_CHECKING:
    from inference_patches.serving.server import Server

_TIMED_TOKENS = 256
PROMPT_IDS = 256  # which any vocabulary has
Arrivals = list[tuple[float, int]]  # when so many tokens came
# The backends are those that a V100 gets, on every card and for every contender.
_ARGUMENTS = (
    "--dtype=float16",
    "--language-model-only",
    "--attention-backend=TRITON_ATTN",
    "--gdn-prefill-backend=triton",
    "--gpu-memory-utilization=0.05",  # only a check of free memory, since the cache size is given
)
WORKING_BYTES = 3 << 30
COLD = "--no-enable-prefix-caching"  # the prompts of `arrivals` all begin alike


class Contender(NamedTuple):
    environment: Mapping[str, str]
    arguments: Sequence[str] = ()


class Timing(NamedTuple):
    first_token_us: float
    per_token_us: float  # over the last 256 tokens


def with_only(*on: envs.Flag) -> dict[str, str]:
    return {flag.name: str(int(flag in on)) for flag in envs.VLLM_FLAGS}


@contextlib.contextmanager
def checkpoint(device: torch.device, shape: ModelShape = RANK_PROXY) -> Iterator[Path]:
    launch.require_plugin()
    # Needs vLLM's dependencies, which the other suites can do without.
    from inference_patches.synthetic.writer import write_checkpoint

    with tempfile.TemporaryDirectory(prefix="inference-patches-") as scratch:
        print(f"Writing 6 GB of random weights to {scratch}.", file=sys.stderr)
        write_checkpoint(Path(scratch, "proxy"), shape, device=device)
        torch.cuda.empty_cache()
        yield Path(scratch, "proxy")


def rounds(
    folder: Path,
    contenders: Mapping[str, Contender],
    cache_bytes: int,
    device: torch.device,
    weight_bytes: int = 6 << 30,
) -> Iterator[dict[str, "Server"]]:
    """The contenders' servers, warmed up, as many side by side as the card holds."""
    from inference_patches.serving.server import Server

    command = [
        launch.vllm_program(),
        "serve",
        str(folder),
        *_ARGUMENTS,
        f"--kv-cache-memory-bytes={cache_bytes}",
    ]
    free, _ = torch.cuda.mem_get_info(device)
    waiting, side_by_side = (
        dict(contenders),
        max(1, free // (WORKING_BYTES + weight_bytes + cache_bytes)),
    )
    while names := list(waiting)[:side_by_side]:
        print(f"Starting {', '.join(names)}, which takes minutes.", file=sys.stderr)
        with contextlib.ExitStack() as running:
            servers = {}
            for name in names:
                environment, arguments = waiting.pop(name)
                server = Server(
                    [*command, *arguments], environment, folder.with_name(f"{name}.log")
                )
                servers[name] = running.enter_context(server)
            for server in servers.values():
                time_request(server.wait_until_ready(), 1024)
            yield servers


def arrivals(server: "Server", prompt_tokens: int, new_tokens: int, **sampling: Any) -> Arrivals:
    prompt = random.Random(0).choices(range(PROMPT_IDS), k=prompt_tokens)
    events = server.timed_completion(new_tokens, prompt=prompt, **{"temperature": 0} | sampling)
    return [(at, len(choice["token_ids"])) for at, choice in events]


def per_token_us(events: Arrivals) -> float:
    return 1e6 * (events[-1][0] - events[0][0]) / max(1, sum(count for _, count in events[1:]))


def time_request(
    server: "Server", prompt_tokens: int, new_tokens: int = _TIMED_TOKENS, **sampling: Any
) -> Timing:
    sent = time.perf_counter()
    events = arrivals(server, prompt_tokens, new_tokens, **sampling)
    return Timing(1e6 * (events[0][0] - sent), per_token_us(events[-_TIMED_TOKENS:]))
