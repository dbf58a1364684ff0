"""Flash-Next's hyper-connections, on one rank and over the peer channel."""

from collections.abc import Iterator

import torch

from inference_patches.suites.hc import accuracy, sharding
from inference_patches.suites.hc.chain import bench
from inference_patches.suites.support.checks import Check

__all__ = ["bench", "verify"]


def verify(device: torch.device) -> Iterator[Check]:
    yield from accuracy.verify(device)
    if device.type == "cuda":
        yield from sharding.verify(device)
