"""How the ranks of a process group agree on whether to use a peer channel."""

import contextlib
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from inference_patches.runtime import devices
from inference_patches.runtime.ranks import topology
from inference_patches.runtime.ranks.peer_channel import (
    SERVING_SECONDS,
    WARM_UP_SECONDS,
    PeerChannel,
    size_refusal,
)

_TRIALS = 12  # both slots, and the counters' wrap


class _Refused(Exception):
    pass


class Broken(str):
    """The reason of links that should work, and failed."""


def _on_every_rank(group: dist.ProcessGroup, step: Callable[[], Any]) -> list[Any]:
    """Every rank's result. If the step fails on one, all raise the same reason."""
    outcome: tuple[Any, str | None]
    try:
        outcome = step(), None
    except Exception as error:  # whatever it is, the others must not be left waiting
        outcome = None, f"rank {group.rank()}: {error}"
    outcomes: list[Any] = [None] * group.size()
    dist.all_gather_object(outcomes, outcome, group)
    results, failures = zip(*outcomes, strict=True)
    if failure := next(filter(None, failures), None):
        raise _Refused(failure)
    return list(results)


def _open(device: torch.device, rank: int, ranks: int) -> PeerChannel:
    devices.load("sum2", device)
    return PeerChannel(device, rank, ranks)


def _try_exchange(channel: PeerChannel) -> None:
    """Some boards advertise peer access, and then drop the writes."""
    shape, generator = (_TRIALS, channel.ranks, 2, 32, 8), torch.Generator().manual_seed(0)
    addends = torch.randint(-255, 256, shape, generator=generator, device="cpu").half()
    expected = addends.sum(dim=(1, 2))  # which FP16 has exactly
    own = addends[:, channel.rank].to(channel.device)
    totals = torch.zeros_like(expected, device=channel.device)
    channel.set_patience(SERVING_SECONDS)
    for total, (a, b) in zip(totals, own, strict=True):
        devices.launch("sum2", channel.device, a, b, total, channel.memory)
    channel.set_patience(WARM_UP_SECONDS)
    if not totals.cpu().equal(expected):
        raise RuntimeError("values written to peer memory did not arrive")


def connect(group: dist.ProcessGroup, device: torch.device) -> PeerChannel | str:
    """A channel on every rank of the gloo group, or on every rank the reason why not."""
    if reason := size_refusal(group.size()):
        return reason
    opened: list[PeerChannel] = []

    def open_own_end() -> bytes:
        opened.append(_open(device, group.rank(), group.size()))
        return bytes(opened[0].memory.handle())

    try:
        cards = _on_every_rank(group, lambda: topology.card(device))
        if reason := next(filter(None, _on_every_rank(group, lambda: topology.refusal(cards))), ""):
            return reason
    except _Refused as refusal:
        return f"the driver does not tell of NVLink on {refusal}"
    try:
        handles = _on_every_rank(group, open_own_end)
        _on_every_rank(group, lambda: opened[0].map_peers(handles))
        _on_every_rank(group, lambda: _try_exchange(opened[0]))
        return opened[0]
    except _Refused as refusal:
        disconnect(group, opened[0] if opened else None)
        return Broken(f"peer memory failed on {refusal}")


def disconnect(group: dist.ProcessGroup, channel: PeerChannel | None) -> None:
    def wait_for_peers() -> None:
        with contextlib.suppress(RuntimeError):  # a rank that is gone maps nothing
            dist.monitored_barrier(group, timedelta(seconds=SERVING_SECONDS))

    if channel:
        channel.close(wait_for_peers)
    else:
        wait_for_peers()
