"""Comparisons for `verify`, made so that two NaN or two empty results cannot pass."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

_GUARD = 64  # values on each side of an output


class Check(NamedTuple):
    case: str
    passed: bool | None  # None: it could not run here
    detail: str


class GuardedOutput:
    """An output full of NaN, between guards that are NaN too."""

    def __init__(
        self, rows: int, columns: int, device: torch.device, dtype: torch.dtype = torch.float16
    ) -> None:
        size = rows * columns + 2 * _GUARD
        self._buffer = torch.full((size,), torch.nan, dtype=dtype, device=device)
        self._values = self._buffer[_GUARD:-_GUARD].view(rows, columns)

    def target(self) -> torch.Tensor:
        return self._values

    def result(self) -> torch.Tensor:
        """The values, or NaN, which fails every check, if a guard was written."""
        guards = torch.cat((self._buffer[:_GUARD], self._buffer[-_GUARD:]))
        return self._values if guards.isnan().all() else self._values * torch.nan


def _is_meaningful(tensor: torch.Tensor) -> bool:
    return bool(tensor.isfinite().all() and tensor.any())


def close_to_fp64(case: str, actual: torch.Tensor, exact: torch.Tensor, limit: float) -> Check:
    """`limit` is in units of the RMS error of rounding the exact result to its dtype."""
    if not (_is_meaningful(actual) and _is_meaningful(exact)):
        return Check(case, False, "not finite, all zero, or written out of bounds")
    rounded = exact.to(actual.dtype)
    error, rounding = ((t.double() - exact).norm().item() for t in (actual, rounded))
    ratio = error / rounding if rounding else (torch.inf if error else 0)
    return Check(case, ratio <= limit, f"error {ratio:.2f} x one rounding (limit {limit})")


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view({2: torch.int16, 4: torch.int32}[tensor.itemsize])


def same_bits(case: str, ours: Sequence[torch.Tensor], theirs: Sequence[torch.Tensor]) -> Check:
    if not all(map(_is_meaningful, (*ours, *theirs))):
        return Check(case, False, "not finite, all zero, or written out of bounds")
    differing = sum(int((_bits(a) != _bits(b)).sum()) for a, b in zip(ours, theirs, strict=True))
    return Check(case, differing == 0, f"{differing} of {sum(t.numel() for t in ours)} differ")
