"""The adaptive depth beside the best fixed one, where a lookup finds nothing."""

import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from inference_patches.plan import depth
from inference_patches.suites.support import proxy, scripts

if TYPE_CHECKING:
    from inference_patches.serving.server import Server

RATES, CLIENTS = (0.4, 0.72, 0.9), (1, 4, 16)
ARGUMENTS = (
    f"--max-num-seqs={max(CLIENTS)}",
    "--scheduler-cls=inference_patches.suites.baselines.scripted_scheduler.Scripted",
)
_TOKENS = 300  # of each reply
_RUNS = 3
_GIVES_UP = 1.03  # at a depth that is so much slower than the best, further ones are slower still


def token_us(server: "Server", rate: float, clients: int, **fixed: int) -> float:
    """Of each client. Every depth meets the same hits."""

    def request(seed: int) -> float:
        draw, reply = random.Random(seed), range(proxy.PROMPT_IDS, proxy.PROMPT_IDS + _TOKENS)
        script = scripts.fields(reply, [draw.random() < rate for _ in reply], **fixed)
        script |= {"max_tokens": _TOKENS, "ignore_eos": True, "temperature": 0}
        sent = time.perf_counter()
        server.post("/v1/completions", prompt=[seed], **script)
        return time.perf_counter() - sent

    with ThreadPoolExecutor(clients) as pool:
        return 1e6 * sum(pool.map(request, range(clients))) / clients / _TOKENS


def row(server: "Server", rate: float, clients: int) -> dict[str, Any]:
    times: dict[int, float] = {}
    for drafts in reversed(depth.DEPTHS):
        if clients <= depth.most_clients(drafts, max(CLIENTS)):
            times[drafts] = token_us(server, rate, clients, depth=drafts)
            if times[drafts] > _GIVES_UP * min(times.values()):
                break
    best = min(times, key=times.__getitem__)
    # Anew and in turns, since the least of several noisy times is too low, and the clock drifts.
    runs = [
        (token_us(server, rate, clients), token_us(server, rate, clients, depth=best))
        for _ in range(_RUNS)
    ]
    ours, fixed = map(statistics.median, zip(*runs, strict=True))
    return {
        "case": f"hits at {rate}, {clients} client{'s' * (clients > 1)}",
        "ours_us": round(ours),
        "best_fixed_us": round(fixed),
        "best_depth": best,
    }


def measure(server: "Server") -> list[dict[str, Any]]:
    token_us(server, max(RATES), max(CLIENTS))  # which loads the kernels of a batch
    return [row(server, rate, clients) for clients in CLIENTS for rate in RATES]
