"""The fusions of a decoder layer, against the unfused operators whose bits they keep."""

from collections.abc import Iterator

import torch

from inference_patches.suites.decode import accuracy, ranks, speculation
from inference_patches.suites.decode.speed import bench
from inference_patches.suites.support.checks import Check

__all__ = ["bench", "verify"]


def verify(device: torch.device) -> Iterator[Check]:
    yield from accuracy.verify(device)
    yield from speculation.verify(device)
    if device.type == "cuda":
        yield from ranks.verify(device)
