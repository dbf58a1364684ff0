"""A coding agent's work through the server, of the single-rank proxy or a real checkpoint."""

import dataclasses
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from inference_patches.errors import SetupError
from inference_patches.plan import speculation
from inference_patches.serving.arguments import CommandLine
from inference_patches.suites.agent import caches, replay, trace
from inference_patches.suites.support import owner, profile, proxy, scripts
from inference_patches.suites.support.timing import Report
from inference_patches.synthetic.shapes import RANK_PROXY

if TYPE_CHECKING:
    from inference_patches.serving.server import Server

_CHOICES = {"ours": speculation.DEFAULT, "3_drafts": "mtp:3", "plain": "off"}
_TOKEN_BYTES, _SPARE_BYTES, _WEIGHT_BYTES = 17 << 10, 2 << 30, 8 << 30  # the first two: of cache
_SPARE_TOKENS = 2048


def _require_room(conversations: trace.Trace, context: int) -> None:
    if (longest := trace.longest(conversations)) > context:
        raise SetupError(f"A conversation has {longest:,} tokens, and the context is {context:,}.")


def _decode(
    server: "Server", requests: Iterable[tuple[trace.Request, dict[str, Any]]]
) -> tuple[list[replay.Replayed], float]:
    """Also the tokens a round."""
    earlier = server.drafted()
    turns = [replay.send(server, request, **fields) for request, fields in requests]
    return turns, round(server.drafted().tokens_a_round(earlier), 2)


def contenders(scratch: Path, context: int) -> dict[str, proxy.Contender]:
    arguments = f"--max-model-len={context + _SPARE_TOKENS}"
    own = {"ours": [caches.HOST_CACHE], "3_drafts": [caches.WHOLE_CHUNKS], "plain": []}
    return {
        name: scripts.contender(typed, arguments, profile.argument(scratch / name), *own[name])
        for name, typed in _CHOICES.items()
    }


def _on_the_proxy(device: torch.device, conversations: trace.Trace) -> Report:
    _require_room(conversations, RANK_PROXY.context - _SPARE_TOKENS)
    longest = max(trace.longest(conversations), caches.CONTEXT)
    found, turn_rows = dict[str, Any](), list[caches.Row]()
    wait: caches.Row = {"case": "wait beside 32K"}
    alone: caches.Row = {"case": "32K alone"}
    cache_bytes = longest * _TOKEN_BYTES + _SPARE_BYTES
    with proxy.checkpoint(device, dataclasses.replace(RANK_PROXY, has_draft_layer=True)) as folder:
        caches.enlarge_tokenizer(folder)
        chosen = contenders(folder.parent, longest)
        for servers in proxy.rounds(folder, chosen, cache_bytes, device, _WEIGHT_BYTES):
            for name, server in servers.items():
                print(f"Timing {name}.", file=sys.stderr)
                if name == "plain":  # its time grows evenly with the context, so the mean serves
                    context = replay.mean_context(found["ours"][0])
                    kernels = profile.measure(server, folder.parent / name, context)
                    continue
                if name == "ours":
                    turn_rows = [*caches.going_back(server), caches.short_turn(server)]
                key = "ours_us" if name == "ours" else "whole_chunks_us"
                caches.longest_wait_us(server)  # which loads the kernels of such steps
                wait[key], alone[key] = caches.longest_wait_us(server), caches.alone_us(server)
                scripts.follow(server)
                if name == "ours":
                    turn_rows.append(caches.beside_copies(server))
                found[name] = _decode(server, replay.scripted(conversations))
    row = {
        "case": "decode",
        "tokens_per_round": found["ours"][1],
        **{f"{name}_us": round(replay.decode_us(turns)) for name, (turns, _) in found.items()},
        "plain_us": round(sum(kernel.microseconds for kernel in kernels)),
    }
    notes = [
        f"{row['plain_us'] / row['ours_us']:.2f}x the speed of plain decoding's kernels, at a mean "
        f"context of {context:,}. 3 drafts give {found['3_drafts'][1]} tokens a round.",
        f"The draft layer's hits are assumed: {replay.COPIED_RATE} where the reply continues "
        f"earlier text, and {replay.OTHER_RATE} elsewhere.",
    ]
    replayed = caches.of_a_replay(conversations, found["ours"][0])
    return Report([row, *replayed, *turn_rows, wait, alone], notes)


def _on_a_checkpoint(line: CommandLine, conversations: trace.Trace) -> Report:
    with (
        tempfile.TemporaryDirectory(prefix="inference-patches-") as scratch,
        owner.serving(line.words, "the server", Path(scratch), {}) as server,
    ):
        _require_room(conversations, server.post("/tokenize", prompt="")["max_model_len"])
        server.timed_completion(32, prompt="Warm up.")
        requests = (request for turns in conversations for request in trace.requests(turns))
        turns, each = _decode(server, ((request, {"seed": 7}) for request in requests))
    row = {"case": "decode", "tokens_per_round": each, "ours_us": round(replay.decode_us(turns))}
    return Report([row], ["The model wrote its own replies, at its own temperature."])


def bench(
    device: torch.device, line: CommandLine | None = None, path: Path | None = None
) -> Report:
    """`line` is that of `serve`, for an owner's checkpoint in place of the proxy."""
    conversations = trace.read(path) if path else trace.made_up()
    return _on_a_checkpoint(line, conversations) if line else _on_the_proxy(device, conversations)
