"""A real exchange between cards, a process on each, under a time limit.

Boards that advertise peer access and then drop the writes make NCCL wait for ever. Only a process
of its own can be ended then.
"""

import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from inference_patches.runtime.ranks import agreement
from inference_patches.runtime.ranks.peer_channel import MAX_RANKS
from inference_patches.runtime.ranks.topology import Wiring

LIMIT_SECONDS = 60
CURE = (
    "Unset any NCCL_ variable, turn off IOMMU and ACS in the BIOS, and in Docker give --ipc=host."
)
_SIZES = (1 << 10, 1 << 20)  # NCCL has other protocols for the large
Collective = Callable[[torch.Tensor], torch.Tensor]


class Outcome(NamedTuple):
    failure: str | None = None  # how the exchange went wrong
    wiring: Wiring | None = None  # that the first ranks' peer channel took


def try_collectives(
    all_reduce: Collective, all_gather: Collective, group: dist.ProcessGroup, device: torch.device
) -> None:
    """As a server calls them: directly, and with NCCL from a CUDA graph too."""
    generator = torch.Generator().manual_seed(0)
    for size in _SIZES:
        shape = 2, group.size(), size
        first, second = torch.randint(-15, 16, shape, generator=generator, device="cpu").half()
        own = first[group.rank()].to(device)
        trials = [(first, all_reduce(own), all_gather(own))]
        if dist.get_backend(group) == "nccl":
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="relaxed"):
                trials.append((second, all_reduce(own), all_gather(own)))
            own.copy_(second[group.rank()])
            graph.replay()
        for shares, total, joined in trials:
            if not (total.cpu().equal(shares.sum(0)) and joined.cpu().equal(shares.flatten())):
                raise RuntimeError("values that the ranks exchanged arrived wrong")


def _collectives(device: torch.device) -> None:
    group = dist.new_group(backend="nccl" if device.type == "cuda" else "gloo")

    def all_reduce(own: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(total := own.clone(), group=group)
        return total

    def all_gather(own: torch.Tensor) -> torch.Tensor:
        dist.all_gather_into_tensor(joined := own.new_empty(group.size() * len(own)), own, group)
        return joined

    try_collectives(all_reduce, all_gather, group, device)


def _write_to_peers(device: torch.device) -> Wiring:
    ranks = dist.get_world_size()
    size = min(ranks, MAX_RANKS)
    group, _ = dist.new_subgroups_by_enumeration(
        [list(range(first, min(first + size, ranks))) for first in range(0, ranks, size)]
    )
    channel = agreement.connect(group, device)
    if isinstance(channel, str):
        raise RuntimeError(channel)
    agreement.disconnect(group, channel)
    return channel.wiring


EXCHANGES = {"collectives": _collectives, "peer memory": _write_to_peers}


def _be_rank(exchange: str, scratch: str, rank: str, *cards: str) -> None:
    device = torch.device(cards[int(rank)])
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group(
        "gloo", f"file://{scratch}/store", rank=int(rank), world_size=len(cards)
    )
    Path(scratch, rank).write_bytes(pickle.dumps(EXCHANGES[exchange](device)))
    dist.barrier()
    dist.destroy_process_group()


def run(exchange: str, cards: Sequence[torch.device], environment: Mapping[str, str]) -> Outcome:
    """No rank's output is passed on: it names the machine."""
    with tempfile.TemporaryDirectory(prefix="inference-patches-") as scratch:
        command = [sys.executable, "-m", __name__, exchange, scratch]
        ranks = [
            subprocess.Popen(
                [*command, str(rank), *map(str, cards)],
                env={**os.environ, **environment},
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
            for rank in range(len(cards))
        ]
        try:
            deadline = time.monotonic() + LIMIT_SECONDS
            while time.monotonic() < deadline:
                statuses = [process.poll() for process in ranks]
                if any(statuses):
                    return Outcome("failed")
                if None not in statuses:
                    return Outcome(wiring=pickle.loads(Path(scratch, "0").read_bytes()))
                time.sleep(0.05)
            return Outcome(f"did not finish in {LIMIT_SECONDS} s")
        finally:
            for process in ranks:
                process.kill()
                process.wait()


if __name__ == "__main__":
    _be_rank(*sys.argv[1:])
