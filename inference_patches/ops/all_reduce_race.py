"""Times our all-reduce against vLLM's on the real cards, to find which steps each gets."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from inference_patches.ops import all_reduce
from inference_patches.runtime.ranks.peer_channel import MOST_FAST_TOKENS, PeerChannel

Rival = Callable[[torch.Tensor], object]
_TOKENS = [1 << power for power in range(MOST_FAST_TOKENS.bit_length())]
_CLEAR_WIN = 1.2  # ours also saves the norm's launch, which is not timed
_CALLS, _ROUNDS = 20, 3
_HEAD_START_CYCLES = 10_000_000


class Heat(NamedTuple):
    tokens: int
    ours_us: float
    vllm_us: float


def _microseconds(call: Callable[[], object]) -> float:
    """The calls queue up behind a wait, so Python's pace does not count, as in a graph."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(_HEAD_START_CYCLES)
    call()  # at which the ranks meet
    start.record()
    for _ in range(_CALLS):
        call()
    end.record()
    end.synchronize()
    return float(1000 * start.elapsed_time(end) / _CALLS)


def run(group: dist.ProcessGroup, channel: PeerChannel, rival: Rival, width: int) -> list[Heat]:
    """The same on every rank: the slowest one's times."""
    all_reduce.prepare(channel.device)
    times = []
    for tokens in _TOKENS:
        x, total = torch.zeros(2, tokens, width, dtype=torch.half, device=channel.device)
        calls = partial(all_reduce.reduce_into, total, x, channel), partial(rival, x)
        times.append([min(_microseconds(call) for _ in range(_ROUNDS)) for call in calls])
    by_rank: list[Any] = [None] * group.size()
    dist.all_gather_object(by_rank, times, group)
    slowest = torch.tensor(by_rank, dtype=torch.float32, device="cpu").amax(dim=0).tolist()
    return [Heat(tokens, *pair) for tokens, pair in zip(_TOKENS, slowest, strict=True)]


def fast_tokens(heats: Sequence[Heat]) -> int:
    """The largest step that stays ours. 0 if vLLM's clearly wins even for one token."""
    won = itertools.takewhile(lambda heat: heat.ours_us <= _CLEAR_WIN * heat.vllm_us, heats)
    return max((heat.tokens for heat in won), default=0)


def describe(heats: Sequence[Heat]) -> str:
    times = ", ".join(f"{tokens}: {ours:.1f} / {stock:.1f}" for tokens, ours, stock in heats)
    return f"µs of an all-reduce by tokens, ours / vLLM's: {times}"
