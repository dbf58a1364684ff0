"""What `bench token` times, in µs."""

import statistics
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import torch

from inference_patches.ops import top_k_top_p
from inference_patches.suites import baselines
from inference_patches.suites.support import proxy, timing

if TYPE_CHECKING:
    from inference_patches.serving.server import Server

CLIENTS = (4, 16, 32)
ONE_CLIENT, SAMPLED, FIRST_TOKEN = "1 client", "1 client, top-k and top-p", "first token"
_PROMPT_TOKENS, _TOKENS_IN_COMPANY = 1024, 96
_SAMPLING: dict[str, Any] = {"temperature": 1.0, "top_k": 20, "top_p": 0.95}  # as Qwen recommends
_VOCABULARY = 248_320


def alone(server: "Server") -> dict[str, float]:
    greedy = proxy.time_request(server, _PROMPT_TOKENS)
    sampled = proxy.time_request(server, _PROMPT_TOKENS, **_SAMPLING)
    return {
        ONE_CLIENT: greedy.per_token_us,
        SAMPLED: sampled.per_token_us,
        FIRST_TOKEN: greedy.first_token_us,
    }


def while_all_decode(streams: Sequence[proxy.Arrivals]) -> float | None:
    """A client's time per token, or None if the server never ran them all at once."""
    start, stop = max(s[0][0] for s in streams), min(s[-1][0] for s in streams)
    shared = ([event for event in stream if start <= event[0] <= stop] for stream in streams)
    times = [proxy.per_token_us(stream) for stream in shared if len(stream) > 1]
    return statistics.median(times) if len(times) == len(streams) else None


def in_company(server: "Server", clients: int) -> float | None:
    def request(_: int) -> proxy.Arrivals:
        return proxy.arrivals(server, _PROMPT_TOKENS, _TOKENS_IN_COMPANY + clients)

    with ThreadPoolExecutor(clients) as pool:
        return while_all_decode(list(pool.map(request, range(clients))))


def top_k_top_p_row(device: torch.device) -> dict[str, Any]:
    """The proxy has a quarter of the vocabulary, but a real rank samples from all of it."""
    top_k_top_p.prepare(device)
    logits = 3 * torch.randn(1, _VOCABULARY, device=device)
    k = torch.tensor([_SAMPLING["top_k"]], dtype=torch.int32, device=device)
    p = logits.new_tensor([_SAMPLING["top_p"]])
    row: dict[str, Any] = {"case": f"top-k and top-p of {_VOCABULARY:,} alone"}
    for name, truncate in {"ours": top_k_top_p.truncate, "vllm": baselines.top_k_top_p()}.items():
        truncate(logits.clone(), k, p)
        graph = timing.capture(lambda run=truncate: run(logits.clone(), k, p))  # type: ignore[misc]
        row[f"{name}_us"] = round(timing.microseconds_per_replay(graph.replay), 1)
    return row
