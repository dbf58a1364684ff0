"""Attention on kernels that read the cache's pages themselves, for sequences with few queries."""

import itertools
from typing import NamedTuple

import torch

from inference_patches import envs
from inference_patches.ops import act_and_mul
from inference_patches.ops.attention.cache import PagedCache, read
from inference_patches.runtime import devices, workspace


class Batch(NamedTuple):
    """All int32, and read on the device, so one captured graph serves any lengths."""

    starts: torch.Tensor  # of each sequence's queries, and the end of the last
    lengths: torch.Tensor  # of each context, which ends with the queries' own tokens
    tables: torch.Tensor  # [sequence, its blocks in order]


class Mask(NamedTuple):
    """Which keys a query sees."""

    window: int = 0  # only those less than so many places from its own; 0 for all
    is_causal: bool = True  # none after its own

    def seen_from(self, place: int, length: int) -> range:
        reach = self.window or length
        end = place + 1 if self.is_causal else min(place + reach, length)
        return range(max(0, place + 1 - reach), max(0, end))


CAUSAL = Mask()


def reference_row(
    out: torch.Tensor,
    query: torch.Tensor,
    context: torch.Tensor,
    scale: float,
    gates: torch.Tensor | None,
) -> None:
    keys, values = context.transpose(1, 2)
    grouped = query.float().unflatten(0, (len(keys), -1))
    out.copy_(((grouped @ keys.mT * scale).softmax(dim=-1) @ values).flatten(0, 1))
    if gates is not None:
        act_and_mul.product_into(out, out, gates, silu=False)


def _launch(
    entry_point: str,
    out: torch.Tensor,
    queries: torch.Tensor,
    cache: PagedCache,
    scale: float,
    gates: torch.Tensor | None,
    mask: Mask,
    *contexts: object,
) -> None:
    rule = scale, *mask, envs.BATCH_INVARIANT.is_on()
    scratch = workspace.get(out.device).view(torch.float32)
    arguments = cache, devices.rows(queries), rule, gates, out, scratch
    devices.launch(entry_point, out.device, *arguments, *contexts)


def sequence_into(
    out: torch.Tensor,
    queries: torch.Tensor,
    cache: PagedCache,
    table: torch.Tensor,
    length: int,
    scale: float,
    gates: torch.Tensor | None,
    mask: Mask,
) -> None:
    """The queries are the last of one context's `length` tokens."""
    if out.is_cuda:
        _launch("attention.sequence", out, queries, cache, scale, gates, mask, table, length)
        return
    spans = [mask.seen_from(place, length) for place in range(length - len(queries), length)]
    first = spans[0].start
    context = read(cache, table, first, spans[-1].stop - first)
    for row, seen in enumerate(spans):
        # A copy: the library's order of summation follows the alignment.
        own = context[:, seen.start - first : seen.stop - first].clone()
        reference_row(out[row], queries[row], own, scale, None if gates is None else gates[row])


def decode_into(
    out: torch.Tensor,
    queries: torch.Tensor,
    cache: PagedCache,
    batch: Batch,
    scale: float,
    max_queries: int,
    gates: torch.Tensor | None = None,
    mask: Mask = CAUSAL,
) -> None:
    """All are [token, head, size]. Rows of a sequence with over `max_queries` are left alone.

    The sigmoid of `gates` multiplies the result, with the bits of an act_and_mul behind it.
    """
    if out.is_cuda:
        contexts = *batch, False, max_queries
        _launch("attention.decode", out, queries, cache, scale, gates, mask, *contexts)
        return
    bounds = itertools.pairwise(batch.starts.tolist())
    for (start, stop), length, table in zip(
        bounds, batch.lengths.tolist(), batch.tables, strict=True
    ):
        if 0 < stop - start <= max_queries:
            rows, own_gates = slice(start, stop), None if gates is None else gates[start:stop]
            sequence_into(out[rows], queries[rows], cache, table, length, scale, own_gates, mask)
