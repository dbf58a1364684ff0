"""What the caches save an agent: in a turn, after going back, and on its return."""

import itertools
import random
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from inference_patches.suites.agent import replay, trace
from inference_patches.suites.support import proxy, scripts
from inference_patches.synthetic.shapes import RANK_PROXY

if TYPE_CHECKING:
    from inference_patches.serving.server import Server

Row = dict[str, Any]

CONTEXT = 104_000  # that these rows need
HOST_CACHE = "--kv-offloading-size=4"
WHOLE_CHUNKS = "--long-prefill-token-threshold=4096"  # the proxy's whole step
_RETURN_TOKENS, _COLD_TOKENS, _CHAT_TOKENS, _NEW_TOKENS = 50_000, 32_768, 100_000, 72
_REWINDS = (0.97, 0.8, 0.6, 0.33)  # the shares of the conversation that stay
_MESSAGE_TOKENS = 400  # the mean of the recorded trace
_QWENS_VOCABULARY = 248_320
_RUNS = 7
_STORED_TOKENS, _ACCEPTED, _ROUNDS = 4096, 4, 60


def enlarge_tokenizer(folder: Path) -> None:
    """The proxy has a quarter of the vocabulary."""
    from inference_patches.synthetic.tokenizer import write_tokenizer

    write_tokenizer(folder, RANK_PROXY.vocabulary, _QWENS_VOCABULARY - RANK_PROXY.vocabulary)


def _fresh(count: int) -> list[int]:
    return random.choices(range(proxy.PROMPT_IDS), k=count)


def _first_token(server: "Server", prompt: list[int]) -> replay.Replayed:
    return replay.send(server, trace.Request(prompt, [0]), temperature=0)


def _us(seconds: float) -> int:
    return round(1e6 * seconds)


def of_a_replay(conversations: trace.Trace, turns: Sequence[replay.Replayed]) -> list[Row]:
    """Of a server that said the recorded replies."""
    remaining, again = iter(turns), [0]
    for conversation in conversations:
        own = itertools.islice(remaining, sum(bool(turn.reply) for turn in conversation))
        again += (
            earlier.prompt_tokens + earlier.reply_tokens - later.cached_tokens
            for earlier, later in itertools.pairwise(own)
        )
    return [
        {"case": "recomputed a turn", "tokens": max(again)},
        {"case": "whole", "ours_us": _us(sum(t.first_token_s + t.decode_s for t in turns))},
    ]


def going_back(server: "Server", tokens: int = _RETURN_TOKENS) -> list[Row]:
    history = _fresh(tokens)
    cold = _first_token(server, history)
    again = [
        kept - _first_token(server, history[:kept] + _fresh(_NEW_TOKENS)).cached_tokens
        for kept in (round(share * tokens) for share in _REWINDS)
    ]
    # It empties the card's cache alone, and only once no copy to host memory is under way.
    while not server.post("/reset_prefix_cache")["success"]:
        time.sleep(0.05)
    back = _first_token(server, history + _fresh(_NEW_TOKENS))
    times = {"ours_us": _us(back.first_token_s), "cold_us": _us(cold.first_token_s)}
    return [
        {"case": "recomputed after a rewind", "tokens": max(again)},
        {"case": f"return at {tokens // 1000}K", **times},
    ]


def short_turn(server: "Server", tokens: int = _CHAT_TOKENS, ids: int = 5000) -> Row:
    """Through the chat API, so with the template and the tokenizer."""
    drawn = random.choices(range(ids // 2, ids), k=ids)  # each is a whole word
    words = server.post("/detokenize", tokens=drawn)["prompt"].split()

    def message(role: str, length: int) -> dict[str, str]:
        return {"role": role, "content": " ".join(random.choices(words, k=length))}

    def count(messages: list[dict[str, str]]) -> int:
        return int(server.post("/tokenize", messages=messages)["count"])

    def exchange(length: int) -> list[dict[str, str]]:
        return [message("assistant", length // 2), message("user", length - length // 2)]

    chat = [message("user", _MESSAGE_TOKENS)]
    markup = count(chat + exchange(2)) - count(chat) - 2
    for _ in range(tokens // (2 * _MESSAGE_TOKENS)):
        chat += exchange(2 * _MESSAGE_TOKENS - markup)
    times = []
    for _ in range(2 + _RUNS):  # the first is cold, and the second loads kernels
        chat += exchange(_NEW_TOKENS - markup)
        sent = time.perf_counter()
        server.post("/v1/chat/completions", messages=chat, max_tokens=1, temperature=0)
        times.append(time.perf_counter() - sent)
    return {
        "case": f"short turn at {tokens // 1000}K",
        "ours_us": _us(statistics.median(times[2:])),
    }


def beside_copies(server: "Server") -> Row:
    """A new prompt goes to host memory as its reply begins. Sent again, it is there already."""
    reply, hits = scripts.accepting(_ACCEPTED, _ROUNDS)
    fields = scripts.fields(reply, hits) | {"temperature": 0}
    requests = (trace.Request(_fresh(_STORED_TOKENS), reply) for _ in range(_RUNS))
    pairs = [[replay.send(server, request, **fields) for _ in range(2)] for request in requests]
    ours, without = (
        round(statistics.median(replay.decode_us([turn]) for turn in turns))
        for turns in zip(*pairs, strict=True)
    )
    return {"case": "decode beside copies", "ours_us": ours, "no_copies_us": without}


def alone_us(server: "Server", tokens: int = _COLD_TOKENS) -> int:
    return _us(_first_token(server, _fresh(tokens)).first_token_s)


def longest_wait_us(server: "Server", tokens: int = _COLD_TOKENS) -> int:
    """Of a stream, between two of its events, while another client's prompt is computed."""
    request = {"prompt": _fresh(_NEW_TOKENS), "max_tokens": tokens, "ignore_eos": True}
    with (
        closing(server.stream("/v1/completions", **request)) as events,
        ThreadPoolExecutor() as pool,
    ):
        next(events)
        other, arrivals = pool.submit(_first_token, server, _fresh(tokens)), [time.perf_counter()]
        for _ in events:
            arrivals.append(time.perf_counter())
            if other.done():
                break
        other.result()
    return _us(max(later - earlier for earlier, later in itertools.pairwise(arrivals)))
