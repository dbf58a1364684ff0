"""Ranks as threads that share the emulated card."""

import contextlib
import ctypes
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch

from inference_patches.runtime.ranks.peer_channel import PeerChannel
from inference_patches.suites.support import teams, timing

CARD = torch.device("cpu", 0)


class _Team:
    """As `teams.Team`. A stream is a thread, and a graph is the calls that it would capture."""

    def __init__(self, channels):
        self.channels, self.device, self.ranks = channels, torch.device("cpu"), len(channels)
        self._streams = [[ThreadPoolExecutor(1) for _ in range(2)] for _ in channels]
        self._queued = []

    def replay(self, *lanes):
        for lane, graphs in enumerate(lanes):
            for streams, graph in zip(self._streams, graphs, strict=True):
                self._queued += map(streams[lane].submit, graph)

    def meet(self):
        while self._queued:
            self._queued.pop(0).result()

    def close(self):
        for streams in self._streams:
            for stream in streams:
                stream.shutdown(cancel_futures=True)


def _part(channel, name):
    address, size = channel.memory.parts()[name]
    return torch.frombuffer((ctypes.c_byte * size).from_address(address), dtype=torch.uint8)


@contextlib.contextmanager
def team(wiring):
    """Only within `v100.emulating`."""
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        streams = dict.fromkeys(("Stream", "stream", "synchronize"), contextlib.nullcontext)
        enter(mock.patch.multiple(torch.cuda, **streams))
        enter(mock.patch.object(PeerChannel, "_part", _part))
        enter(mock.patch.object(timing, "capture", lambda *calls: calls))
        with mock.patch.object(torch, "zeros_like"):  # of the pinned memory that `fence` reads
            channels = enter(teams._streams(CARD, wiring))
        yield enter(contextlib.closing(_Team(channels)))
