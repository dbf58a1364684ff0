"""Runs one program on several ranks: a process for each, or a pair of streams for each."""

import contextlib
import os
import pickle
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from inference_patches.runtime import devices
from inference_patches.runtime.ranks import agreement
from inference_patches.runtime.ranks.peer_channel import SERVING_SECONDS, PeerChannel, host_memory
from inference_patches.runtime.ranks.topology import Wiring
from inference_patches.suites.support.checks import Check

Result = TypeVar("Result")
Checks = Callable[["Team"], list[Check]]
EXCHANGE = "exchange"  # the case of a check that found a rank missing


class NoChannel(Exception):
    """The ranks agreed not to use peer memory. The message says why."""


@dataclass
class Team:
    """The ranks that this process drives.

    Ranks on streams wait for launches that this very thread has yet to make. So they run only
    captured graphs: an allocation or a lazily loaded kernel could block the thread.
    """

    channels: list[PeerChannel]
    seed: int  # the same in every process

    def __post_init__(self) -> None:
        self.device, self.ranks = self.channels[0].device, self.channels[0].ranks
        self.streams = [[torch.cuda.Stream() for _ in range(2)] for _ in self.channels]
        torch.manual_seed(self.seed)

    def meet(self) -> None:
        torch.cuda.synchronize()
        if dist.is_initialized():
            dist.barrier()

    def replay(self, *lanes: Sequence[torch.cuda.CUDAGraph]) -> None:
        """Each lane has a graph for each rank here, and a stream of its own."""
        for lane, graphs in enumerate(lanes):
            for streams, graph in zip(self.streams, graphs, strict=True):
                with torch.cuda.stream(streams[lane]):
                    graph.replay()


@contextlib.contextmanager
def echoing(device: torch.device, wiring: Wiring) -> Iterator[PeerChannel]:
    """One rank, which receives its own values in place of each peer's."""
    with host_memory(wiring) as host:
        channel = PeerChannel(device, 0, wiring, host)
    channel.attach_peers([channel] * wiring.ranks)
    yield channel
    channel.close()


@contextlib.contextmanager
def _streams(device: torch.device, wiring: Wiring) -> Iterator[list[PeerChannel]]:
    with host_memory(wiring) as host:
        channels = [PeerChannel(device, rank, wiring, host) for rank in range(wiring.ranks)]
    for channel in channels:
        channel.attach_peers(channels)
    yield channels
    for channel in channels:
        channel.close()


@contextlib.contextmanager
def _process(
    device: torch.device, rank: int, ranks: int, folder: Path, wiring: Wiring | None
) -> Iterator[list[PeerChannel]]:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    group: Any = dist.group.WORLD
    channel = agreement.connect(group, device, wiring)
    if isinstance(channel, str):
        raise NoChannel(channel)
    if channel.wiring.has_broken_nvlink:
        agreement.disconnect(group, channel)
        raise NoChannel(agreement.Broken(f"NVLink is reported, and fails: {channel.wiring}"))
    yield [channel]
    agreement.disconnect(group, channel)
    dist.destroy_process_group()


def _child(
    index: int,
    program: Callable[[Team], object],
    cards: Sequence[torch.device],
    ranks: int,
    seed: int,
    folder: Path,
    wiring: Wiring | None,
) -> None:
    # Streams that share one of the default 8 hardware queues would wait for each other.
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"
    device = cards[index]
    torch.cuda.set_device(device)
    if len(cards) == 1:
        opening = _streams(device, wiring or Wiring.uniform(ranks))
    else:
        opening = _process(device, index, ranks, folder, wiring)
    try:
        with opening as channels:
            for channel in channels:
                channel.set_patience(SERVING_SECONDS)
            result = program(Team(channels, seed))
    except NoChannel as refusal:
        result = refusal
    (folder / str(index)).write_bytes(pickle.dumps(result))


def run(
    program: Callable[[Team], Result],
    ranks: int,
    cards: Sequence[torch.device],
    wiring: Wiring | None = None,
) -> list[Result]:
    """A process on each of `cards`, and its result. Given one card, the ranks are its streams.

    `wiring` stands in for the real one.
    """
    with tempfile.TemporaryDirectory(prefix="inference-patches-") as scratch:
        arguments = program, cards, ranks, int(torch.randint(2**31, ())), Path(scratch), wiring
        torch.multiprocessing.spawn(_child, arguments, nprocs=len(cards))
        results = [pickle.loads(Path(scratch, str(at)).read_bytes()) for at in range(len(cards))]
    if isinstance(results[0], NoChannel):
        raise results[0]
    return results


def worst_of_each(by_process: list[list[Check]]) -> list[Check]:
    longest = max(by_process, key=len)
    faults = {check.case: check for some in by_process for check in some if not check.passed}
    return list(({check.case: check for check in longest} | faults).values())


def _on(checks: Checks, cards: list[torch.device], ranks: int, label: str) -> list[Check]:
    try:
        found = worst_of_each(run(checks, ranks, cards))
    except NoChannel as reason:
        passed = False if isinstance(reason.args[0], agreement.Broken) else None
        return [Check(f"{ranks} {label}", passed, f"not checked, since {reason}")]
    return [check._replace(case=f"{ranks} {label}, {check.case}") for check in found]


def _on_one_card(checks: Checks, card: torch.device, ranks: int) -> Iterator[Check]:
    """CUDA does not promise that streams run side by side, and while another process uses the
    card they may not. Processes are slower but take turns, and a real fault shows there too."""
    for check in _on(checks, [card], ranks, "streams"):
        if check.case.endswith(EXCHANGE):
            yield Check(
                check.case, None, "a stream stalled, as when the card is in use: trying processes"
            )
            yield from _on(checks, [card] * ranks, ranks, "processes")
        else:
            yield check


def verify(checks: Checks, device: torch.device) -> Iterator[Check]:
    """Asked of every card. Each group of ranks is tried when its first card is."""
    for ranks in (2, 4):
        if device.index % ranks == 0:
            cards = devices.gpus()[device.index :][:ranks]
            yield from (
                _on(checks, cards, ranks, "cards")
                if len(cards) == ranks
                else _on_one_card(checks, device, ranks)
            )
