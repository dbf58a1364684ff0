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
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from inference_patches.runtime.ranks import agreement
from inference_patches.runtime.ranks.peer_channel import MAX_RANKS
from inference_patches.runtime.ranks.topology import Wiring

LIMIT_SECONDS = 60
_VALUES = 1 << 20


class Outcome(NamedTuple):
    failure: str | None = None  # how the exchange went wrong
    wiring: Wiring | None = None  # that the first ranks' peer channel took


def _all_reduce(device: torch.device) -> None:
    group = dist.new_group(backend="nccl" if device.type == "cuda" else "gloo")
    ramp, ranks = torch.arange(_VALUES, device=device), dist.get_world_size()
    total = ramp * (dist.get_rank() + 1)
    dist.all_reduce(total, group=group)
    if not total.equal(ramp * (ranks * (ranks + 1) // 2)):
        raise RuntimeError("the sum is wrong")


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


EXCHANGES = {"all-reduce": _all_reduce, "peer memory": _write_to_peers}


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
