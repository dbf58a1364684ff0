"""Which ranks' cards can share memory at NVLink's latency."""

import itertools
import socket
from collections.abc import Sequence
from typing import NamedTuple

import pynvml
import torch


class Card(NamedTuple):
    """Named so that it means the same to every rank, whatever its CUDA_VISIBLE_DEVICES."""

    machine: str
    uuid: str


def card(device: torch.device) -> Card:
    return Card(socket.gethostname(), f"GPU-{torch.cuda.get_device_properties(device).uuid}")


def has_nvlink(first: Card, second: Card) -> bool:
    pynvml.nvmlInit()
    try:
        handles = [pynvml.nvmlDeviceGetHandleByUUID(end.uuid) for end in (first, second)]
        status = pynvml.nvmlDeviceGetP2PStatus(*handles, pynvml.NVML_P2P_CAPS_INDEX_NVLINK)
        return bool(status == pynvml.NVML_P2P_STATUS_OK)
    finally:
        pynvml.nvmlShutdown()


def refusal(cards: Sequence[Card]) -> str | None:
    """Why ranks on these cards should not use peer memory, or None."""
    if len({card.machine for card in cards}) > 1:
        return "the ranks are on several machines"
    for (rank, first), (other, second) in itertools.combinations(enumerate(cards), 2):
        if first != second and not has_nvlink(first, second):
            return f"no NVLink joins ranks {rank} and {other}"
    return None
