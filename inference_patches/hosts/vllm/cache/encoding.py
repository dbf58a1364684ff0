"""Encodes only those messages of a chat that no earlier request had.

A tokenizer cuts a text at its special tokens before anything else, and encodes each piece alone.
So a text can be cut ahead of each message, and the tokens are still those of the whole.
"""

import contextvars
import functools
import sys
import threading
from array import array
from typing import Any

from cachetools import LRUCache
from transformers import TokenizersBackend
from vllm.renderers.hf import HfRenderer

from inference_patches.hosts.vllm import patching

_MESSAGE_START = "<|im_start|>"
_CACHE_BYTES = 64 << 20  # about 6 million tokens, with their text
_ENTRY_BYTES = 400
_salt: contextvars.ContextVar[str | None] = contextvars.ContextVar("cache_salt")


def always_cuts_at_messages(tokenizer: Any) -> bool:
    if not isinstance(tokenizer, TokenizersBackend) or tokenizer.split_special_tokens:
        return False
    added = {token.content: token for token in tokenizer.added_tokens_decoder.values()}
    start = added.get(_MESSAGE_START)
    if start is None or start.normalized or start.lstrip or start.single_word:
        return False
    # Another that runs into it would win, since it begins first.
    ends = (token[at:] for token in added for at in range(1, len(token)))
    return not any(end.startswith(_MESSAGE_START[: len(end)]) for end in ends) and not any(
        token.single_word for token in added.values()
    )


class MessageEncoder:
    def __init__(self, tokenizer: Any, cache_bytes: int = _CACHE_BYTES) -> None:
        self._tokenizer, self._lock = tokenizer, threading.Lock()
        self._known: LRUCache[Any, tuple[array[int], int]] = LRUCache(cache_bytes, lambda e: e[1])

    def encode(self, text: str, salt: str | None) -> list[int]:
        """Each salt has entries of its own, or the time would tell what others have sent."""
        first, *rest = text.split(_MESSAGE_START)
        pieces = [first, *(_MESSAGE_START + piece for piece in rest)]
        with self._lock:
            found = {p: entry[0] for p in pieces if (entry := self._known.get((salt, p)))}
        if new := [piece for piece in dict.fromkeys(pieces) if piece not in found]:
            encoded = self._tokenizer(new, add_special_tokens=False, verbose=False)["input_ids"]
            with self._lock:
                for piece, ids in zip(new, encoded, strict=True):
                    found[piece] = array("i", ids)
                    size = _ENTRY_BYTES + sum(map(sys.getsizeof, (salt, piece, found[piece])))
                    if size <= self._known.maxsize:
                        self._known[salt, piece] = found[piece], size
        tokens = array("i")
        for piece in pieces:
            tokens += found[piece]
        return tokens.tolist()


@functools.cache
def _encoder_of(renderer: Any) -> MessageEncoder | None:
    tokenizer = renderer.get_tokenizer()
    return MessageEncoder(tokenizer) if always_cuts_at_messages(tokenizer) else None


async def _noting_the_salt(render: Any, renderer: Any, *args: Any, **kwargs: Any) -> Any:
    """vLLM adds it to a prompt only once that is encoded."""
    token = _salt.set((kwargs.get("prompt_extras") or {}).get("cache_salt"))
    try:
        return await render(renderer, *args, **kwargs)
    finally:
        _salt.reset(token)


async def _with_the_salt(tokenize: Any, renderer: Any, prompt: Any, params: Any) -> Any:
    """The thread that encodes has a context of its own."""
    if _salt in contextvars.copy_context() and "prompt" in prompt:
        prompt = {**prompt, "cache_salt": _salt.get()}
    return await tokenize(renderer, prompt, params)


def _by_message(tokenize: Any, renderer: Any, prompt: Any, params: Any) -> Any:
    """Until vLLM keeps what it has encoded."""
    is_plain = not (params.add_special_tokens or params.return_token_offsets)
    if is_plain and "cache_salt" in prompt and (encoder := _encoder_of(renderer)):
        tokens = encoder.encode(prompt["prompt"], prompt["cache_salt"])
        most = params.get_encode_kwargs().get("max_length")
        if most is None or len(tokens) <= most:
            return renderer._build_tokens_prompt(tokens, prompt)
    return tokenize(renderer, prompt, params)


def install() -> None:
    patching.wrap(HfRenderer, "render_chat_async")(_noting_the_salt)
    patching.wrap(HfRenderer, "tokenize_prompt_async")(_with_the_salt)
    patching.wrap(HfRenderer, "_tokenize_prompt")(_by_message)
