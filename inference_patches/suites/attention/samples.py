"""Random batches, with shuffled block tables and NaN in every unused place of the cache."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from inference_patches.ops import attention


class Heads(NamedTuple):
    queries: int
    kv: int
    size: int
    block_size: int


RANK_OF_27B = Heads(queries=6, kv=1, size=256, block_size=784)  # at TP4


class Sample(NamedTuple):
    queries: torch.Tensor
    cache: attention.PagedCache
    batch: attention.Batch
    scale: float
    contexts: list[torch.Tensor]  # as written: [K or V, token, KV head, size]


def sample(
    heads: Heads, sequences: Sequence[tuple[int, int]], e4m3: bool, device: torch.device
) -> Sample:
    """Each sequence is its number of queries and its length."""
    counts, lengths = zip(*sequences, strict=True)
    width = -(-max(lengths) // heads.block_size)
    tables = torch.randperm(len(lengths) * width, device=device).view(-1, width)
    shape = (tables.numel(), 2, heads.block_size, heads.kv, heads.size)
    nan, dtype = (0x7F, torch.uint8) if e4m3 else (torch.nan, torch.float16)
    scales = 0.01 + torch.rand(2, heads.kv, device=device) / 20
    cache = attention.PagedCache(torch.full(shape, nan, dtype=dtype, device=device), *scales)

    contexts = [torch.randn(2, n, *shape[3:], device=device).half() for n in lengths]
    for context, table in zip(contexts, tables, strict=True):
        slots = table[:, None] * heads.block_size + torch.arange(heads.block_size, device=device)
        attention.write(cache, context[0], context[1], slots.flatten()[: context.shape[1]])
    starts = tables.new_tensor([0, *itertools.accumulate(counts)])
    batch = attention.Batch(starts.int(), tables.new_tensor(lengths).int(), tables.int())
    queries = (2 * torch.randn(sum(counts), heads.queries, heads.size, device=device)).half()
    return Sample(queries, cache, batch, heads.size**-0.5, contexts)
