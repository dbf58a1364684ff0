"""A kernel that only reads: the benchmarks' lower bound for any kernel over the same bytes."""

from collections.abc import Callable

import torch

from inference_patches.runtime import devices


def reader(size: int, device: torch.device) -> Callable[[], None]:
    """A call that reads `size` random bytes of its own."""
    devices.load("read_floor", device)
    units = torch.randint(256, (-(-size // 16), 16), dtype=torch.uint8, device=device)
    checksum = torch.zeros(1, dtype=torch.int32, device=device)
    return lambda: devices.launch("read_floor", device, units, checksum)
