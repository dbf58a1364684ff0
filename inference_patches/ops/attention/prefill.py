"""Attention for one sequence's many queries: two cuBLAS products round our softmax.

The context is gathered a window at a time. Everything lies in the workspace.
"""

import math
from typing import NamedTuple

import torch

from inference_patches import envs
from inference_patches.ops import act_and_mul
from inference_patches.ops.attention.cache import PagedCache, gather_into
from inference_patches.ops.attention.decode import CAUSAL, Mask, sequence_into
from inference_patches.runtime import devices, native, workspace

# A row is one head of one query. With fewer, gathering the context costs more than cuBLAS saves.
MIN_ROWS = {"cuda": 1024, "cpu": 32}
MAX_ROWS = 6144  # at once. More would narrow the windows, each of which rewrites the rows' sums
_MAX_WINDOW = native.limit("softmax_keys")
_KEY_ALIGNMENT = 64  # keeps cuBLAS on its tensor cores


class Running(NamedTuple):
    """Of the windows so far, by KV head and row."""

    sums: torch.Tensor  # the weighted values
    stats: torch.Tensor  # the largest score, and what the sums are divided by


def _take(scratch: torch.Tensor, dtype: torch.dtype, *shape: int) -> tuple[torch.Tensor, ...]:
    """A tensor from the start of the FP16 `scratch`, and the rest of that."""
    size = math.prod(shape) * dtype.itemsize // 2
    return scratch[:size].view(dtype).view(shape), scratch[size + -size % 128 :]


def _product_into(out: torch.Tensor, left: torch.Tensor, right: torch.Tensor, adds: bool) -> None:
    if not out.is_cuda:
        out.baddbmm_(left.float(), right.float(), beta=int(adds))
    elif adds:
        torch.baddbmm(out, left, right, torch.float32, out=out)
    else:
        torch.bmm(left, right, torch.float32, out=out)


def _weigh(
    scores: torch.Tensor,
    cache: PagedCache,
    running: Running,
    group: int,
    first_seen: int,
    scale: float,
    is_first: bool,
) -> torch.Tensor:
    """The FP16 weights of the last rows, in the place of their scores. Rescales their sums."""
    _, rows, keys = scores.shape
    weights = scores.view(torch.float16)[..., :keys]
    if scores.is_cuda:
        arguments = cache, scores, *running, group, first_seen, scale, is_first
        devices.launch("attention.softmax", scores.device, *arguments)
        return weights
    k_scales, v_scales = cache.scales() if cache.is_e4m3 else torch.ones(2, 1, 1)
    sums, (tops, totals) = running.sums[:, -rows:], running.stats[:, -rows:].unbind(2)
    if is_first:
        tops.fill_(-torch.inf), totals.zero_()
    unseen = torch.arange(keys) >= first_seen + torch.arange(rows)[:, None] // group
    exponents = (scores * (scale * k_scales[..., None])).masked_fill(unseen, -torch.inf)
    top = tops.maximum(exponents.amax(2))
    weights.copy_((exponents - top[..., None]).exp() * 2**14)
    shrinks = (tops - top).exp()
    totals.mul_(shrinks).add_(weights.sum(2, dtype=torch.float32) / v_scales)
    sums *= shrinks[..., None]
    tops.copy_(top)
    return weights


def _by_products(
    out: torch.Tensor,
    queries: torch.Tensor,
    cache: PagedCache,
    table: torch.Tensor,
    length: int,
    scale: float,
) -> None:
    """Both are [KV head, token, head in group, size]."""
    kv_heads, tokens, group, size = queries.shape
    rows, scratch = _take(workspace.get(out.device), torch.float16, kv_heads, tokens * group, size)
    rows.view(queries.shape).copy_(queries)
    sums, scratch = _take(scratch, torch.float32, *rows.shape)
    stats, scratch = _take(scratch, torch.float32, *rows.shape[:2], 2)
    running, prefix = Running(sums, stats), length - tokens
    fitting = len(scratch) // (2 * kv_heads * (size + tokens * group))
    window = min(fitting - fitting % _KEY_ALIGNMENT, _MAX_WINDOW)
    for first in range(0, length, window):
        keys = min(window, length - first + (first - length) % _KEY_ALIGNMENT)
        context, rest = _take(scratch, torch.float16, 2, keys, kv_heads, size)
        gather_into(context, cache, table, first, length)
        skipped = max(0, first - prefix)  # these queries come before the window
        scores, _ = _take(rest, torch.float32, kv_heads, (tokens - skipped) * group, keys)
        _product_into(scores, rows[:, skipped * group :], context[0].permute(1, 2, 0), adds=False)
        first_seen = prefix + skipped + 1 - first
        weights = _weigh(scores, cache, running, group, first_seen, scale, is_first=first == 0)
        _product_into(sums[:, skipped * group :], weights, context[1].transpose(0, 1), first > 0)
    torch.div(sums.view(queries.shape), stats[..., 1:].unflatten(1, (tokens, group)), out=out)


def prefill_into(
    out: torch.Tensor,
    queries: torch.Tensor,
    cache: PagedCache,
    table: torch.Tensor,
    length: int,
    scale: float,
    gates: torch.Tensor | None = None,
    mask: Mask = CAUSAL,
) -> None:
    """As `decode_into`, for one sequence. The cache holds `length` tokens, the queries' last."""
    tokens, heads, _ = queries.shape
    if mask.window >= length:
        mask = mask._replace(window=0)
    if tokens * heads < MIN_ROWS[out.device.type] or mask != CAUSAL or envs.BATCH_INVARIANT.is_on():
        sequence_into(out, queries, cache, table, length, scale, gates, mask)
        return
    parts = math.ceil(tokens / max(1, MAX_ROWS // heads))
    by_kv_head = (
        tensor.unflatten(1, (cache.values.shape[3], -1)).transpose(0, 1).chunk(parts, dim=1)
        for tensor in (out, queries)
    )
    length -= tokens
    for target, part in zip(*by_kv_head, strict=True):
        length += part.shape[1]
        _by_products(target, part, cache, table, length, scale)
    if gates is not None:
        act_and_mul.product_into(out.flatten(1), out.flatten(1), gates.flatten(1), silu=False)
