"""Attention for sequences with few queries. A query's bits depend on its own context alone."""

import itertools
from typing import NamedTuple

import torch

from inference_patches.ops import gated_product
from inference_patches.ops.attention.cache import PagedCache, read
from inference_patches.runtime import devices, workspace


class Batch(NamedTuple):
    """All int32, and read on the device, so one captured graph serves any lengths."""

    starts: torch.Tensor  # of each sequence's queries, and the end of the last
    lengths: torch.Tensor  # of each context, which ends with the queries' own tokens
    tables: torch.Tensor  # [sequence, its blocks in order]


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
        gated_product.product_into(out, out, gates, silu=False)


def decode_into(
    out: torch.Tensor,
    queries: torch.Tensor,
    cache: PagedCache,
    batch: Batch,
    scale: float,
    max_queries: int,
    gates: torch.Tensor | None = None,
) -> None:
    """All are [token, head, size]. Rows of a sequence with over `max_queries` are left alone.

    The sigmoid of `gates` multiplies the result, with the bits of a gated product behind it.
    """
    if out.is_cuda:
        scratch = workspace.get(out.device).view(torch.float32)
        arguments = cache, devices.rows(queries), *batch, False, max_queries, scale, gates
        devices.launch("attention.decode", out.device, *arguments, out, scratch)
        return
    bounds = itertools.pairwise(batch.starts.tolist())
    for (start, stop), length, table in zip(
        bounds, batch.lengths.tolist(), batch.tables, strict=True
    ):
        for row in range(start, stop if stop - start <= max_queries else start):
            context = read(cache, table, 0, max(0, length - (stop - 1 - row)))
            own_gates = None if gates is None else gates[row]
            reference_row(out[row], queries[row], context, scale, own_gates)
