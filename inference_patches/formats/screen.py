"""A head cut down to one sign a weight, which finds the rows that are worth scoring.

Signs alone fail on real heads. Hidden states are huge along a few directions in which the head is
tiny, and there the signs' error drowns the logits. So those directions are kept exactly, and so
are those in which the head is largest. See docs/design/speculation.md.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch.nn.functional import pad

from inference_patches.runtime import native

ROWS = native.limit("screen_rows")  # of a part. Row i of the head is in part i % parts.
UNIT = native.limit("unit_signs")
DIRECTIONS = native.limit("screen_directions")
_FEWEST_PARTS = 128  # so that a small vocabulary has candidates enough
_ITERATIONS = 8
# Value 4 * i + byte of a word's 32 is bit i of that byte.
_BIT_OF_VALUE = torch.arange(8, dtype=torch.uint8)[:, None]


class Screen(NamedTuple):
    """A logit is about scale * signs . (x * column scales) + corrections . (directions . x).

    That is up to a shift which all of a rank's logits share.
    """

    signs: torch.Tensor  # uint8 [part, unit, row, 16]
    scales: torch.Tensor  # float32 [part, row]
    corrections: torch.Tensor  # float16 [part, row, direction]
    directions: torch.Tensor  # float16 [direction, K], and the column scales as one more
    tokens: int


def _parts(tokens: int) -> int:
    return max(-(-tokens // ROWS), min(tokens, _FEWEST_PARTS))


def size_bytes(tokens: int, columns: int) -> int:
    row = -(-columns // UNIT) * UNIT // 8 + 4 + 2 * DIRECTIONS
    return _parts(tokens) * ROWS * row + 2 * (1 + DIRECTIONS) * columns


def _extreme_directions(covariance: torch.Tensor) -> torch.Tensor:
    """Orthonormal columns, by subspace iteration: a whole eigendecomposition takes a minute."""
    size = len(covariance)
    shifted = covariance.clone()
    shifted.diagonal().add_(1e-6 * covariance.trace() + 1e-30)  # past its rounding errors
    factor = torch.linalg.cholesky_ex(shifted).L
    start = torch.randn(size, DIRECTIONS, generator=torch.Generator().manual_seed(0))
    most, least = start.chunk(2, dim=1)
    for _ in range(_ITERATIONS):
        most = torch.linalg.qr(shifted @ most).Q
        least = torch.linalg.qr(torch.cholesky_solve(least, factor)).Q
    both: torch.Tensor = torch.linalg.qr(torch.cat((most, least), dim=1).nan_to_num()).Q
    return pad(both, (0, DIRECTIONS - both.shape[1]))


def _column_scales(covariance: torch.Tensor, directions: torch.Tensor) -> torch.Tensor:
    """The spread of each column, once the directions are taken out."""
    along = covariance @ directions
    along -= directions @ (directions.T @ along) / 2
    spread = (covariance.diagonal() - 2 * (directions * along).sum(dim=1)).clamp(min=1e-30).sqrt()
    return (spread / spread.max()).clamp(min=1e-3)


def _packed(is_positive: torch.Tensor) -> torch.Tensor:
    """[rows, unit, 16]"""
    bits = pad(is_positive, (0, -is_positive.shape[1] % UNIT)).view(len(is_positive), -1, 4, 8, 4)
    return (bits.byte() << _BIT_OF_VALUE.to(bits.device)).sum(dim=3, dtype=torch.uint8).flatten(2)


def unpacked(signs: torch.Tensor) -> torch.Tensor:
    """From [..., unit, 16] to [..., padded K] of 1 and -1."""
    bits = signs.unflatten(-1, (4, 1, 4)) >> _BIT_OF_VALUE.to(signs.device) & 1
    return bits.flatten(-4).float() * 2 - 1


def build(row_ranges: Callable[[], Iterable[torch.Tensor]], tokens: int) -> Screen:
    """`row_ranges` goes through the head in FP32, some rows at a time."""
    mean = torch.stack([rows.sum(dim=0) for rows in row_ranges()]).sum(dim=0) / tokens
    covariance, device = mean.new_zeros((len(mean), len(mean))), mean.device
    for rows in row_ranges():
        covariance.addmm_((centred := rows - mean).T, centred, alpha=1 / tokens)
    covariance = covariance.cpu()  # since a card's solvers would stay in its memory
    directions = _extreme_directions(covariance)
    stored = torch.cat((directions.T, _column_scales(covariance, directions)[None])).half()
    exact, column_scales = stored.to(device).float().split(DIRECTIONS)

    parts, done = _parts(tokens), 0
    screen = Screen(
        mean.new_zeros((parts, -(-len(mean) // UNIT), ROWS, UNIT // 8), dtype=torch.uint8),
        mean.new_zeros((parts, ROWS)),
        mean.new_zeros((parts, ROWS, DIRECTIONS), dtype=torch.float16),
        stored.to(device),
        tokens,
    )
    for rows in row_ranges():
        along = (centred := rows - mean) @ exact.T
        rest = centred.addmm_(along, exact, alpha=-1).div_(column_scales)
        # At this scale a row keeps its length along itself, so a high logit is not shrunk.
        scales = (rest.square().sum(dim=1) / rest.abs().sum(dim=1)).nan_to_num()
        kept = torch.where(rest > 0, column_scales, -column_scales) @ exact.T * scales[:, None]
        own = torch.arange(done, done := done + len(rows), device=device)
        part, row = own % parts, own // parts
        screen.signs[part, :, row], screen.scales[part, row] = _packed(rest > 0), scales
        screen.corrections[part, row] = (along - kept).half()
    return screen
