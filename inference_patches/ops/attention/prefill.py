"""Attention for one sequence's many queries, on torch's memory-efficient kernel.

That kernel has Volta tensor-core code, but reads no pages and no E4M3. So the context is gathered
into the workspace a window at a time, and the windows' results are merged by their log-sum-exp.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from inference_patches.ops.attention.cache import PagedCache, gather_into
from inference_patches.runtime import devices, workspace

MAX_ROWS = 16384  # queries times heads in one call, which bounds every temporary
MIN_PIECE_TOKENS = 256
CAUSAL_PREFIX_TOKENS = 1024  # a shorter prefix goes with the queries' own tokens
_BYTES_PER_VALUE = 24  # of MAX_ROWS rows: the kernel's FP32 sums, its output, and the merge's
_UNMASKED, _CAUSAL_FROM_THE_END = 0, 2


class Partial(NamedTuple):
    values: torch.Tensor  # [piece of the context, token, KV head, head in group, size]
    log_totals: torch.Tensor  # the same, less the last axis


def prefill_scratch_bytes(head_size: int) -> int:
    """The most that a call allocates, beside the workspace."""
    return _BYTES_PER_VALUE * MAX_ROWS * head_size


def _attend(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, mask: int, scale: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """All [batch, token, head, size]. Returns the result, and its log-sum-exp less that size."""
    if queries.is_cuda:
        # Not SDPA, whose choice of kernel differs by card.
        out, log_totals, *_ = torch.ops.aten._efficient_attention_forward(
            queries, keys, values, None, None, None, None, None, 0.0, mask, True, scale=scale
        )
        return out, log_totals[..., : queries.shape[1]].transpose(1, 2)
    scores = torch.einsum("bqhd,bkhd->bhqk", queries.float(), keys.float()) * scale
    if mask == _CAUSAL_FROM_THE_END:
        scores += torch.full(scores.shape[2:], -torch.inf).triu(
            1 + keys.shape[1] - queries.shape[1]
        )
    out = torch.einsum("bhqk,bkhd->bqhd", scores.softmax(dim=-1), values.float())
    return out.half(), scores.logsumexp(dim=-1).transpose(1, 2)


def _gathered(cache: PagedCache, table: torch.Tensor, first: int, tokens: int) -> torch.Tensor:
    shape = torch.Size((2, tokens, *cache.values.shape[3:]))
    context = workspace.get(table.device)[: shape.numel()].view(shape)
    gather_into(context, cache, table, first)
    return context


def _over_prefix(
    queries: torch.Tensor, context: torch.Tensor, pieces: int, scale: float
) -> Partial:
    """With no mask, a group's heads are just more rows, and pieces of the context a batch."""
    tokens, _, group, _ = queries.shape
    rows = queries.transpose(1, 2).flatten(0, 1).expand(pieces, -1, -1, -1)
    keys, values = context.unflatten(1, (pieces, -1))
    results = _attend(rows, keys, values, _UNMASKED, scale)
    return Partial(*(part.unflatten(1, (tokens, group)).transpose(2, 3) for part in results))


def _over_own_tokens(queries: torch.Tensor, context: torch.Tensor, scale: float) -> Partial:
    """KV heads are the batch, and each is its group's heads by a stride of zero."""
    keys, values = context.transpose(1, 2)[:, :, :, None].expand(-1, -1, -1, queries.shape[2], -1)
    results = _attend(queries.transpose(0, 1), keys, values, _CAUSAL_FROM_THE_END, scale)
    return Partial(*(part.transpose(0, 1)[None] for part in results))


def _partials(
    queries: torch.Tensor, cache: PagedCache, table: torch.Tensor, length: int, scale: float
) -> Iterator[Partial]:
    window = len(workspace.get(table.device)) // cache.values[0, :, 0].numel()
    done, prefix = 0, length - len(queries)
    while prefix - done >= CAUSAL_PREFIX_TOKENS:
        tokens = min(prefix - done, window)
        # The kernel gives a block to some 32 rows, so few queries alone would leave the card idle.
        pieces = max(1, min(MAX_ROWS // queries.shape[:3].numel(), tokens // MIN_PIECE_TOKENS))
        tokens -= tokens % pieces
        yield _over_prefix(queries, _gathered(cache, table, done, tokens), pieces, scale)
        done += tokens
    yield _over_own_tokens(queries, _gathered(cache, table, done, length - done), scale)


def _merged(*partials: Partial) -> Partial:
    log_total = torch.cat([partial.log_totals for partial in partials]).logsumexp(0, keepdim=True)
    total = torch.zeros_like(partials[0].values[:1], dtype=torch.float32)
    for values, log_totals in partials:
        total += (values * (log_totals - log_total).exp()[..., None]).sum(0, keepdim=True)
    return Partial(total, log_total)


def prefill_into(
    out: torch.Tensor,
    queries: torch.Tensor,
    cache: PagedCache,
    table: torch.Tensor,
    length: int,
    scale: float,
) -> None:
    """Both are [token, head, size]. The cache holds `length` tokens, the queries' own last."""
    step, kv_heads = max(1, MAX_ROWS // queries.shape[1]), cache.values.shape[3]
    length -= len(queries)
    for target, part in zip(out.split(step), devices.rows(queries).split(step), strict=True):
        length += len(part)
        partials = _partials(part.unflatten(1, (kv_heads, -1)), cache, table, length, scale)
        result = next(partials)
        for partial in partials:
            result = _merged(result, partial)
        target.copy_(result.values[0].flatten(1, 2))
