"""Each row's largest value, sent to the CPU with no copy and no wait.

The kernel stores straight into pinned memory. A copy would hand the stream to another engine and
back, which takes several times as long.
"""

import functools

import torch

from inference_patches.runtime import devices

_PARTS = 16  # blocks to a row
_RING_ROWS = 1 << 16
_MAX_ROWS = _RING_ROWS // 16  # so that a result outlives every step that can be in flight


class _Ring:
    """Never freed, since torch's allocator does not know that a kernel is still to write there."""

    def __init__(self) -> None:
        self._rows = torch.zeros(_RING_ROWS, _PARTS, dtype=torch.float32, device="cpu").pin_memory()
        self._next = 0

    def take(self, rows: int) -> torch.Tensor:
        start = self._next if self._next + rows <= _RING_ROWS else 0
        self._next = start + rows
        return self._rows[start : self._next]


@functools.cache
def _ring(device: torch.device) -> _Ring:
    devices.load("row_maxima", device)
    return _Ring()


def _fits_the_kernel(rows: torch.Tensor) -> bool:
    is_whole_units = rows.dtype == torch.float16 and rows.shape[1] % 8 == 0
    return rows.is_cuda and is_whole_units and 0 < len(rows) <= _MAX_ROWS


def send(rows: torch.Tensor) -> torch.Tensor:
    """The maxima of each row's parts, NaN included. Read them once the stream has come this far."""
    if not _fits_the_kernel(rows):
        return rows.amax(dim=1, keepdim=True).to("cpu", non_blocking=True)
    maxima = _ring(rows.device).take(len(rows))
    devices.launch("row_maxima", rows.device, devices.rows(rows), maxima)
    return maxima
