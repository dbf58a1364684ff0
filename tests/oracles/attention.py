"""Attention and E4M3 rounding in FP64, from their definitions."""

import torch

from tests.oracles.weights import small_float


def exact_attention(queries, keys, values, scale, window=0, is_causal=True):
    """[token, head, size]. The queries are those of the last tokens."""
    group = queries.shape[1] // keys.shape[1]
    rows = torch.empty_like(queries, dtype=torch.float64)
    positions = torch.arange(len(keys), device=keys.device)
    ahead = positions - positions[len(keys) - len(queries) :, None]
    hidden = (ahead > 0) & is_causal
    if window:
        hidden |= ahead.abs() >= window
    for head in range(queries.shape[1]):
        scores = scale * queries[:, head].double() @ keys[:, head // group].double().T
        weights = (scores - scores.masked_fill(hidden, -torch.inf).amax(1, keepdim=True)).exp()
        weights = weights.masked_fill(hidden, 0)
        rows[:, head] = weights @ values[:, head // group].double() / weights.sum(1, keepdim=True)
    return rows


def nearest_e4m3(values):
    """The nearest finite E4M3 number, and between two the one with an even code."""
    grid = small_float(torch.arange(127, dtype=torch.uint8), 4, 3).to(values.device)
    middles, magnitudes = (grid[1:] + grid[:-1]) / 2, values.double().abs().contiguous()
    down, up = (torch.bucketize(magnitudes, middles, right=right) for right in (False, True))
    return grid[torch.where(down % 2 == 0, down, up)].copysign(values)
