"""Makes the proxy, whose weights are random, say a given reply, and its draft layer guess it.

Both still do all their work, and only then are their tokens replaced.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from inference_patches import envs
from inference_patches.plan import speculation
from inference_patches.serving.arguments import words_of
from inference_patches.suites.support import proxy

if TYPE_CHECKING:
    from inference_patches.serving.server import Server

ARGUMENTS = (
    "--enable-trace-replay",
    "--worker-extension-cls=inference_patches.suites.baselines.scripted_worker.Scripted",
)
ENVIRONMENT = {"VLLM_SERVER_DEV_MODE": "1"}  # for `follow`
_PROXY_ARGUMENTS = (
    *("--max-num-seqs=4", "--max-num-batched-tokens=4096"),
    *("--enable-prefix-caching", "--enable-prompt-tokens-details"),
    "--distributed-executor-backend=mp",  # as at TP4, the scheduler has a process of its own
)


def contender(typed: str, *arguments: str) -> proxy.Contender:
    """The proxy with this choice of `--speculation`."""
    config = speculation.tuned(speculation.read(typed))
    words = words_of({"speculative_config": config} if config else {})
    environment = proxy.with_only(envs.ANY_DEVICE, envs.DECODE_FUSED) | ENVIRONMENT
    return proxy.Contender(environment, [*_PROXY_ARGUMENTS, *ARGUMENTS, *words, *arguments])


def follow(server: "Server") -> None:
    """From now on, every request must have `fields`, or its drafts will be wrong."""
    server.send("/collective_rpc", method="follow_scripts")


def fields(reply: Sequence[int], hits: Sequence[bool], **others: int) -> dict[str, Any]:
    """Of a request. `hits` says which of the reply's tokens the drafter guesses."""
    guesses = [token if hit else token ^ 1 for token, hit in zip(reply, hits, strict=True)]
    return {"vllm_xargs": {"reply": list(reply), "guesses": guesses, **others}}


def accepting(drafts: int, rounds: int) -> tuple[list[int], list[bool]]:
    """A reply and its hits: a phrase, which a lookup finds, and between two a token it cannot."""
    phrase = range(proxy.PROMPT_IDS, proxy.PROMPT_IDS + drafts)
    surprises = range(phrase.stop, phrase.stop + rounds)
    reply = [*phrase] * 8 + [token for new in surprises for token in (new, *phrase)]
    return reply, [token in phrase for token in reply]
