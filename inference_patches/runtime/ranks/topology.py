"""How the ranks' cards are joined."""

import enum
import itertools
import os
import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pynvml
import torch

Pair = tuple[int, int]  # of ranks, the lower first


class Link(enum.Enum):
    """Where a rank's values reach its peer. The fastest first."""

    NVLINK = "NVLink"
    PCIE = "PCIe"
    HOST = "host memory"


@dataclass(frozen=True)
class Wiring:
    ranks: int
    offered: Mapping[Pair, Link]  # by the driver
    failed: tuple[Pair, ...] = ()  # in their trial, so they go through host memory

    @classmethod
    def of(cls, ranks: int, link: Callable[[int, int], Link]) -> "Wiring":
        return cls(ranks, {pair: link(*pair) for pair in itertools.combinations(range(ranks), 2)})

    @classmethod
    def uniform(cls, ranks: int, link: Link = Link.NVLINK) -> "Wiring":
        return cls.of(ranks, lambda *_: link)

    @classmethod
    def in_pairs(cls, ranks: int, between: Link) -> "Wiring":
        return cls.of(ranks, lambda low, high: Link.NVLINK if low // 2 == high // 2 else between)

    def link(self, rank: int, peer: int) -> Link:
        pair = min(rank, peer), max(rank, peer)
        return Link.HOST if pair in self.failed else self.offered[pair]

    def joined_by(self, link: Link) -> list[Pair]:
        return [pair for pair in self.offered if self.link(*pair) is link]

    @property
    def nvlink_pairs(self) -> list[Pair]:
        """Where four ranks are two such pairs. No trial enters it, as it orders their sums."""
        pairs = [pair for pair, link in self.offered.items() if link is Link.NVLINK]
        return pairs if self.ranks == 4 and sorted(sum(pairs, ())) == [0, 1, 2, 3] else []

    @property
    def slowest_link(self) -> Link:
        return next(link for link in reversed(Link) if self.joined_by(link))

    @property
    def has_broken_nvlink(self) -> bool:
        return any(self.offered[pair] is Link.NVLINK for pair in self.failed)

    def __str__(self) -> str:
        def listed(pairs: Sequence[Pair]) -> str:
            is_all = len(pairs) == len(self.offered)
            return "all ranks" if is_all else "ranks " + ", ".join(f"{a}-{b}" for a, b in pairs)

        parts = [
            f"{link.value} joins {listed(pairs)}"
            for link in Link
            if (pairs := self.joined_by(link))
        ]
        lost = [f"direct writes failed between {listed(self.failed)}"] if self.failed else []
        return "; ".join(parts + lost)


class Card(NamedTuple):
    """Named so that it means the same to every rank, whatever its CUDA_VISIBLE_DEVICES."""

    machine: str
    uuid: str


def card(device: torch.device) -> Card:
    return Card(socket.gethostname(), f"GPU-{torch.cuda.get_device_properties(device).uuid}")


def _driver_offers(first: Card, second: Card, capability: int) -> bool:
    pynvml.nvmlInit()
    try:
        handles = [pynvml.nvmlDeviceGetHandleByUUID(end.uuid) for end in (first, second)]
        return bool(
            pynvml.nvmlDeviceGetP2PStatus(*handles, capability) == pynvml.NVML_P2P_STATUS_OK
        )
    finally:
        pynvml.nvmlShutdown()


def _best_link(first: Card, second: Card) -> Link:
    if first == second or _driver_offers(first, second, pynvml.NVML_P2P_CAPS_INDEX_NVLINK):
        return Link.NVLINK
    # Owners of boards that drop peer writes have set this for NCCL already.
    is_allowed = os.environ.get("NCCL_P2P_DISABLE", "0") == "0"
    is_offered = is_allowed and _driver_offers(first, second, pynvml.NVML_P2P_CAPS_INDEX_WRITE)
    return Link.PCIE if is_offered else Link.HOST


def wiring(cards: Sequence[Card]) -> Wiring:
    """Of ranks on one machine, as the driver describes it."""
    return Wiring.of(len(cards), lambda low, high: _best_link(cards[low], cards[high]))
