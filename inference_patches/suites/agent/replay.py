"""Sends a trace's turns to a server, one after another."""

import random
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from inference_patches.suites.agent import trace
from inference_patches.suites.support import scripts

if TYPE_CHECKING:
    from inference_patches.serving.server import Server

# How often a draft layer is taken to be right, where the text continues earlier text and
# elsewhere. These give the 3.2 tokens a round of 3 drafts that owners report for real weights.
COPIED_RATE, OTHER_RATE = 0.96, 0.72
_KEYS = (16, 8, 4)  # lengths of a match, of which the longest counts


class Replayed(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    reply_tokens: int
    first_token_s: float
    decode_s: float  # from the first token to the last


def continuations(turns: list[trace.Turn]) -> list[bool]:
    """For each token of a conversation: whether it also followed the latest match before it."""
    text = [token for turn in turns for token in turn.added + turn.reply]
    followers: dict[tuple[int, ...], int] = {}
    found = []
    for at, token in enumerate(text):
        keys = [tuple(text[at - size : at]) for size in _KEYS if size <= at]
        found.append(next((followers[key] for key in keys if key in followers), None) == token)
        followers.update(dict.fromkeys(keys, token))
    return found


def scripted(conversations: trace.Trace) -> Iterator[tuple[trace.Request, dict[str, Any]]]:
    """Each request, and the fields that make the proxy say its reply."""
    draw = random.Random(0)
    for turns in conversations:
        continues = continuations(turns)
        for request in trace.requests(turns):
            own = continues[len(request.prompt) :][: len(request.reply)]
            hits = [draw.random() < (COPIED_RATE if copied else OTHER_RATE) for copied in own]
            yield request, scripts.fields(request.reply, hits) | {"temperature": 0}


def send(server: "Server", request: trace.Request, **fields: Any) -> Replayed:
    """It asks for no token ids, with which the server would first send the whole prompt back."""
    sent = time.perf_counter()
    events = server.stream(
        "/v1/completions",
        prompt=request.prompt,
        max_tokens=len(request.reply),
        ignore_eos=True,
        stream_options={"include_usage": True},
        **fields,
    )
    *tokens, (_, last) = [(time.perf_counter(), event) for event in events]
    usage, first = last["usage"], tokens[0][0]
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
    counts = usage["prompt_tokens"], cached, usage["completion_tokens"]
    return Replayed(*counts, first - sent, tokens[-1][0] - first)


def decode_us(turns: list[Replayed]) -> float:
    return 1e6 * sum(t.decode_s for t in turns) / sum(t.reply_tokens - 1 for t in turns)


def mean_context(turns: list[Replayed]) -> int:
    """Over the decoded tokens."""
    total = sum((t.prompt_tokens + t.reply_tokens / 2) * (t.reply_tokens - 1) for t in turns)
    return round(total / sum(t.reply_tokens - 1 for t in turns))
