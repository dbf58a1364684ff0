"""How the ranks of a process group agree on a peer channel, and on the link between each two."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from inference_patches.runtime import devices
from inference_patches.runtime.ranks import peer_channel, topology
from inference_patches.runtime.ranks.host_file import HostFile
from inference_patches.runtime.ranks.peer_channel import (
    SERVING_SECONDS,
    WARM_UP_SECONDS,
    PeerChannel,
    size_refusal,
)
from inference_patches.runtime.ranks.topology import Link, Pair, Wiring

SEVERAL_MACHINES = "the ranks are on several machines"
_TRIALS = 12  # both slots, and the counters' wrap
_PAIR_SECONDS = 3  # a board that drops all writes has six pairs to wait for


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


def _open(device: torch.device, rank: int, wiring: Wiring, host: HostFile | None) -> PeerChannel:
    devices.load("sum2", device)
    return PeerChannel(device, rank, wiring, host)


def _try_exchange(channel: PeerChannel, seconds: float) -> None:
    """Some boards advertise peer access, and then drop the writes."""
    shape, generator = (_TRIALS, channel.ranks, 2, 32, 8), torch.Generator().manual_seed(0)
    addends = torch.randint(-255, 256, shape, generator=generator, device="cpu").half()
    expected = addends.sum(dim=(1, 2))  # which FP16 has exactly
    own = addends[:, channel.rank].to(channel.device)
    totals = torch.zeros_like(expected, device=channel.device)
    channel.set_patience(seconds)
    for total, (a, b) in zip(totals, own, strict=True):
        devices.launch("sum2", channel.device, a, b, total, channel.memory)
    channel.set_patience(WARM_UP_SECONDS)
    if not totals.cpu().equal(expected):
        raise RuntimeError("values written to peer memory did not arrive")


def _establish(
    group: dist.ProcessGroup,
    device: torch.device,
    wiring: Wiring,
    members: Sequence[int],
    seconds: float = SERVING_SECONDS,
) -> Any:
    """A channel that has passed its trial, on each of `members`. Other ranks only keep step."""
    own = members.index(group.rank()) if group.rank() in members else None
    opened: list[PeerChannel] = []

    def on_members(step: Callable[[int], Any]) -> list[Any]:
        results = _on_every_rank(group, lambda: None if own is None else step(own))
        return [results[member] for member in members]

    def offer_host_memory(rank: int) -> HostFile | None:
        return None if rank else files.enter_context(peer_channel.host_memory(wiring))

    def open_own_end(rank: int) -> bytes:
        opened.append(_open(device, rank, wiring, host))
        return bytes(opened[0].memory.handle())

    try:
        with contextlib.ExitStack() as files:
            host = on_members(offer_host_memory)[0]
            handles = on_members(open_own_end)
        on_members(lambda _: opened[0].map_peers(handles))
        on_members(lambda _: _try_exchange(opened[0], seconds))
    except _Refused:
        disconnect(group, opened[0] if opened else None)
        raise
    return opened[0] if opened else None


def _passes_alone(group: dist.ProcessGroup, device: torch.device, pair: Pair) -> bool:
    try:
        disconnect(group, _establish(group, device, Wiring.uniform(2), pair, _PAIR_SECONDS))
    except _Refused:
        return False
    return True


def _establish_the_best(group: dist.ProcessGroup, device: torch.device, wiring: Wiring) -> Any:
    try:
        return _establish(group, device, wiring, range(wiring.ranks))
    except _Refused:
        direct = wiring.joined_by(Link.NVLINK) + wiring.joined_by(Link.PCIE)
        failed = tuple(sorted(pair for pair in direct if not _passes_alone(group, device, pair)))
        if not failed:
            raise
    return _establish(group, device, replace(wiring, failed=failed), range(wiring.ranks))


def connect(
    group: dist.ProcessGroup, device: torch.device, wiring: Wiring | None = None
) -> PeerChannel | str:
    """A channel on every rank of the gloo group, or on every rank the reason why not.

    `wiring` stands in for what the driver says.
    """
    if reason := size_refusal(group.size()):
        return reason
    try:
        cards = _on_every_rank(group, lambda: topology.card(device))
        if len({card.machine for card in cards}) > 1:
            return SEVERAL_MACHINES
        offered = wiring or _on_every_rank(group, lambda: topology.wiring(cards))[0]
    except _Refused as refusal:
        return f"the driver does not tell of the links on {refusal}"
    try:
        channel: PeerChannel = _establish_the_best(group, device, offered)
    except _Refused as refusal:
        return Broken(f"peer memory failed on {refusal}")
    channel.shares_a_card = len(set(cards)) < len(cards)
    return channel


def disconnect(group: dist.ProcessGroup, channel: PeerChannel | None) -> None:
    def wait_for_peers() -> None:
        with contextlib.suppress(RuntimeError):  # a rank that is gone maps nothing
            dist.monitored_barrier(group, timedelta(seconds=SERVING_SECONDS))

    if channel:
        channel.close(wait_for_peers)
    else:
        wait_for_peers()
