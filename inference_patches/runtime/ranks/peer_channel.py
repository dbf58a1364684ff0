"""One rank's end of the peer channel, and the one owner of its memory.

docs/design/peer-channel.md describes the protocol.
"""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Sequence
from concurrent import futures
from types import SimpleNamespace

import torch

from inference_patches.errors import PeerError
from inference_patches.runtime import native
from inference_patches.runtime.ranks import host_file
from inference_patches.runtime.ranks.host_file import HostFile
from inference_patches.runtime.ranks.topology import Link, Pair, Wiring

MAX_RANKS = native.limit("ranks")
CELLS = native.limit("peer_cells")  # 16-byte units that one launch can swap with each peer
WARM_UP_SECONDS, SERVING_SECONDS = 300, 10
# Every start takes its counters through the wrap, so a fault there could not hide for days.
FIRST_GENERATION = -8
# Beyond this, bytes count for more than latency, and the channel sends each value twice its size.
MOST_FAST_TOKENS = 64


def size_refusal(ranks: int) -> str | None:
    if not 1 < ranks <= MAX_RANKS:
        return f"the peer channel takes 2 to {MAX_RANKS} ranks, not {ranks}"
    return None


def host_memory(wiring: Wiring) -> contextlib.AbstractContextManager[HostFile | None]:
    """For the ranks' ends to be opened in, if a link needs it."""
    if not wiring.joined_by(Link.HOST):
        return contextlib.nullcontext()
    return host_file.created(wiring.ranks * native.bindings().PeerMemory.region_bytes)


class PeerChannel:
    """All ranks must make the same calls in the same order, each lane's on one stream."""

    def __init__(
        self, device: torch.device, rank: int, wiring: Wiring, host: HostFile | None = None
    ) -> None:
        self.device, self.rank, self.ranks, self.wiring = device, rank, wiring.ranks, wiring
        self.fast_tokens = MOST_FAST_TOKENS  # larger steps are left to vLLM's all-reduce
        self.shares_a_card = False  # with another rank's process
        self.memory = native.bindings().PeerMemory(device.index, rank, self.ranks)
        self._is_hosted = host is not None
        if host:
            with host.opened() as file:
                self.memory.map_host(file, self.peers(Link.HOST))
        self.bytes = len(self._part("all").zero_())
        self.generations().fill_(FIRST_GENERATION)
        self.set_patience(WARM_UP_SECONDS)
        self._missing = self._status("missing")
        with torch.inference_mode(False):
            self._missing_on_host = torch.zeros_like(self._missing, device="cpu", pin_memory=True)
        self._side_stream = torch.cuda.Stream(device)
        # A new thread's card is the first, where its first call would open a context.
        self._waiter = futures.ThreadPoolExecutor(
            1, "peer-channel", torch.cuda.set_device, (device,)
        )

    def _part(self, name: str) -> torch.Tensor:
        address, size = self.memory.parts()[name]
        layout = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=layout), device=self.device)

    def _status(self, name: str) -> torch.Tensor:
        """Every rank must be able to mark it, so with one link in host memory it lies there."""
        if not self._is_hosted:
            return self._part(name)
        address, size = self.memory.parts()[name]
        return torch.frombuffer((ctypes.c_byte * size).from_address(address), dtype=torch.uint8)

    def generations(self) -> torch.Tensor:
        return self._part("generations").view(torch.int32)

    def set_patience(self, seconds: float) -> None:
        """How long a kernel waits for a peer. Graphs that are already captured follow it too."""
        torch.cuda.synchronize(self.device)
        self._status("patience_ms").view(torch.int32).fill_(round(1000 * seconds))
        torch.cuda.synchronize(self.device)

    def peers(self, *links: Link) -> list[int]:
        """All, or those that these links reach."""
        others = (rank for rank in range(self.ranks) if rank != self.rank)
        return [peer for peer in others if not links or self.wiring.link(self.rank, peer) in links]

    @functools.cached_property
    def partners(self) -> Pair | None:
        """On two pairs: this rank's mate, and the rank that has its place in the other pair."""
        if not (pairs := self.wiring.nvlink_pairs):
            return None
        own, other = pairs if self.rank in pairs[0] else pairs[::-1]
        place = own.index(self.rank)
        return own[1 - place], other[place]

    def map_peers(self, handles: Sequence[bytes]) -> None:
        """Connect to other processes, given each rank's `memory.handle()`."""
        for peer in self.peers(Link.NVLINK, Link.PCIE):
            self.memory.map(peer, handles[peer])

    def attach_peers(self, channels: Sequence["PeerChannel"]) -> None:
        """Connect to ranks in this process. With itself for each, a rank gets its own values."""
        for peer in self.peers():
            self.memory.attach(peer, channels[peer].memory)

    def _raise_if(self, missing: torch.Tensor) -> None:
        if ranks := [str(rank) for rank, flag in enumerate(missing.tolist()) if flag]:
            raise PeerError(
                f"Rank {' and '.join(ranks)} of {self.ranks} did not arrive at the peer channel in "
                "time, so this step's results are void. Look for that rank's own error in the "
                "log, and restart the server."
            )

    def check(self) -> None:
        """Raise if any rank has given up on another. Does not wait for queued kernels."""
        with torch.cuda.stream(self._side_stream):
            self._raise_if(self._missing)

    def fence(self) -> Callable[[], None]:
        """A call that waits for the work queued so far, and raises if its results are void."""
        if not self._is_hosted:
            self._missing_on_host.copy_(self._missing, non_blocking=True)
        done = torch.cuda.Event()
        done.record()

        def wait() -> None:
            if not done.query():
                # vLLM's own collectives may wait for the lost rank for ever.
                finished = self._waiter.submit(done.synchronize)
                while not futures.wait([finished], timeout=1).done:
                    self.check()
                finished.result()
            self._raise_if(self._missing if self._is_hosted else self._missing_on_host)

        return wait

    def close(self, wait_for_peers: Callable[[], object] = lambda: None) -> None:
        """CUDA wants peers to unmap memory before it is freed, hence `wait_for_peers`."""
        torch.cuda.synchronize(self.device)
        self._waiter.shutdown(wait=False)
        self._missing = self._missing.clone()
        try:
            for peer in self.peers():
                self.memory.release(peer)
            wait_for_peers()
        finally:
            self.memory.release(self.rank)
