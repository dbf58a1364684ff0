"""What an agent waits for in a turn, on the single-rank proxy with its prefix cache on."""

import random
import statistics
import time
from typing import TYPE_CHECKING

from inference_patches.errors import SetupError
from inference_patches.suites.support import proxy
from inference_patches.suites.support.timing import Report

if TYPE_CHECKING:
    from inference_patches.serving.server import Server

_HISTORY_TOKENS, _NEW_TOKENS, _SHORT_TOKENS = 32768, 200, 128
_RUNS = 9


def first_token(server: "Server", history: list[int], new_tokens: int) -> tuple[float, int]:
    """The median µs until a reply of one token, and the fewest tokens that came from the cache."""
    times, cached = [], []
    for _ in range(1 + _RUNS):  # the first loads kernels
        prompt = history + random.choices(range(proxy.PROMPT_IDS), k=new_tokens)
        sent = time.perf_counter()
        usage = server.post("/v1/completions", prompt=prompt, max_tokens=1, temperature=0)["usage"]
        times.append(1e6 * (time.perf_counter() - sent))
        cached.append((usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0))
    return statistics.median(times[1:]), min(cached[1:])


def measure(server: "Server", history_tokens: int = _HISTORY_TOKENS) -> Report:
    short, _ = first_token(server, [], _SHORT_TOKENS)
    history = random.choices(range(proxy.PROMPT_IDS), k=history_tokens)
    server.post("/v1/completions", prompt=history, max_tokens=1)
    second, cached = first_token(server, history, _NEW_TOKENS)
    if not cached:
        raise SetupError("The server cached nothing of the first turn, so there is no second.")
    rows = [
        {"case": f"first token of {_SHORT_TOKENS}", "ours_us": round(short)},
        {"case": f"second turn at {history_tokens // 1024}K", "ours_us": round(second)},
    ]
    total = history_tokens + _NEW_TOKENS
    return Report(rows, [f"Of the second turn's {total} tokens, {cached} came from the cache."])
