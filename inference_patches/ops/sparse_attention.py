"""Attention over the spans of four tokens that an indexer picks. See docs/design/flash-next.md."""

from typing import NamedTuple

import torch

from inference_patches.ops import attention, rotary
from inference_patches.ops.attention.cache import read
from inference_patches.ops.attention.decode import reference_row
from inference_patches.runtime import devices, native, workspace

SPAN, HEADS, SIZE = map(native.limit, ("span_tokens", "index_heads", "index_size"))
RING_WIDTH = native.limit("ring_width")  # a raw key, and its three positions as int32


class Tokens(NamedTuple):
    sequences: torch.Tensor  # int32: each token's
    places: torch.Tensor  # int64: in its sequence, or negative if it only pads the batch
    starts: torch.Tensor  # int32: of each sequence's tokens, and the end of the last


class Rows(NamedTuple):
    """The spans' keys, or the rings of last raw keys, of which a sequence has one block."""

    values: torch.Tensor  # [block, row, width]
    tables: torch.Tensor
    slots: torch.Tensor  # int64: where each token writes, or negative


def prepare(device: torch.device) -> None:
    devices.load("indexer", device)
    rotary.prepare(device)


def refusal(heads: int, kv_heads: int, size: int, span: int, budget: int) -> str | None:
    if (heads, kv_heads, size) != (HEADS, 1, SIZE):
        return f"the indexer has {heads} + {kv_heads} heads of {size}, not {HEADS} + 1 of {SIZE}"
    if span != SPAN or budget < SPAN or budget % SPAN:
        return f"the indexer picks {budget} tokens in spans of {span}, not in whole spans of {SPAN}"
    return None


def _store(rows: Rows, tokens: torch.Tensor, new: torch.Tensor) -> None:
    slots, size = rows.slots[tokens], rows.values.shape[1]
    rows.values[slots[slots >= 0] // size, slots[slots >= 0] % size] = new[slots >= 0]


def _write_reference(
    raw: torch.Tensor,
    positions: torch.Tensor,
    layer: rotary.Layer,
    tokens: Tokens,
    ring: Rows,
    keys: Rows,
) -> None:
    tags = torch.nn.functional.pad(positions.T, (0, 1)).int().contiguous().view(torch.float16)
    entries, capacity = torch.cat((raw, tags), dim=1), ring.values.shape[1]
    for sequence, bounds in enumerate(tokens.starts.unfold(0, 2, 1).tolist()):
        own = torch.arange(*bounds)
        if not len(own):
            continue
        start = int(tokens.places[own[0]])
        earlier = torch.arange(start - start % SPAN, start) % capacity
        joined = torch.cat((ring.values[ring.tables[sequence, 0], earlier], entries[own]))
        spans = joined[: len(joined) // SPAN * SPAN].unflatten(0, (-1, SPAN))
        means = spans[..., :SIZE].float().mean(dim=1, keepdim=True).half()
        firsts = spans[:, 0, SIZE:].contiguous().view(torch.int32).T.long()
        turned = rotary.reference(means, layer.key_weight, firsts, layer)
        _store(keys, own[SPAN - 1 - len(earlier) :: SPAN], turned[:, 0])
        _store(ring, own[-capacity:], entries[own[-capacity:]])


def write_index(
    projected: torch.Tensor,
    positions: torch.Tensor,
    layer: rotary.Layer,
    tokens: Tokens,
    ring: Rows,
    keys: Rows,
) -> torch.Tensor:
    """Stores the keys of the spans that these tokens close, and returns the indexer's queries."""
    positions = positions.expand(3, -1)
    if not projected.is_cuda:
        heads = projected.unflatten(1, (-1, SIZE))
        _write_reference(heads[:, HEADS], positions, layer, tokens, ring, keys)
        return rotary.reference(heads[:, :HEADS], layer.query_weight, positions, layer)
    queries = projected.new_empty(len(projected), HEADS, SIZE)
    arguments = projected, layer[:3], (positions, layer.axes, layer.table), tokens, ring, keys
    devices.launch("indexer.write", projected.device, *arguments, queries)
    return queries


def _seen(query: torch.Tensor, keys: torch.Tensor, length: int, budget: int) -> torch.Tensor:
    closed = length // SPAN
    scores = (keys.flatten(0, 1)[:closed].float() @ query.float().T).relu().sum(dim=1)
    best = scores.argsort(descending=True, stable=True)[: budget // SPAN].sort().values
    chosen = (best[:, None] * SPAN + torch.arange(SPAN)).flatten()
    return torch.cat((chosen, torch.arange(closed * SPAN, length)))


def attend_into(
    out: torch.Tensor,
    heads: rotary.Outputs,
    scale: float,
    cache: attention.PagedCache,
    tables: torch.Tensor,
    index_queries: torch.Tensor,
    tokens: Tokens,
    keys: Rows,
    budget: int,
) -> None:
    """Each token sees its open span, and `budget` tokens of the closed ones that score best."""
    if not out.is_cuda:
        for row, (sequence, place) in enumerate(zip(*tokens[:2], strict=True)):
            length = max(0, int(place) + 1)
            blocks = keys.tables[sequence, : length // SPAN // keys.values.shape[1] + 1]
            seen = _seen(index_queries[row], keys.values[blocks], length, budget)
            context = read(cache, tables[sequence], 0, length)[:, seen]
            reference_row(out[row], heads.queries[row], context, scale, heads.gates[row])
        return
    count, scratch = len(out), workspace.get(out.device).view(torch.float32)
    shapes = (count + 1,), (count,), (count, budget // SPAN + 1)
    batch = attention.Batch(*map(tables.new_empty, shapes))
    arguments = index_queries, tokens, keys, cache, tables, *batch, scratch
    devices.launch("indexer.select", out.device, *arguments)
    rule = scale, *attention.CAUSAL, False
    decode = cache, heads.queries, rule, heads.gates, out, scratch, *batch, True, 1
    devices.launch("attention.decode", out.device, *decode)
