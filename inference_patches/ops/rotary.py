"""From attention's projection to its queries and gates, and its keys and values in the cache.

Queries and keys are normed by head, with a weight of 1 + w, and then turned by RoPE.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from inference_patches.ops import attention, fused_add_rms_norm
from inference_patches.runtime import devices, native

_UNIT, _AXES = native.limit("unit_values"), 3


class Layer(NamedTuple):
    query_weight: torch.Tensor
    key_weight: torch.Tensor
    eps: float
    axes: torch.Tensor  # uint8: which of a token's three positions each frequency follows
    table: torch.Tensor  # [position, cosines and then sines]


class Outputs(NamedTuple):
    queries: torch.Tensor  # [token, head, size]
    gates: torch.Tensor


def prepare(device: torch.device) -> None:
    devices.load("rotary", device)
    attention.prepare(device)


def frequency_axes(sections: Sequence[int], interleaved: bool) -> torch.Tensor:
    """`sections` counts the frequencies that follow time, height and width."""
    if not interleaved:
        return torch.arange(len(sections)).repeat_interleave(torch.tensor(sections)).byte()
    axes = [i % _AXES if i // _AXES < sections[i % _AXES] else 0 for i in range(sum(sections))]
    return torch.tensor(axes, dtype=torch.uint8)


def refusal(layer: Layer) -> str | None:
    tensors = layer.query_weight, layer.key_weight, layer.table
    if not all(t.dtype == torch.float16 and devices.is_aligned(t) for t in tensors):
        return "the Q/K norms' weights and RoPE's table are not aligned float16"
    turned = layer.table.shape[1]
    if turned != 2 * len(layer.axes) or turned % (2 * _UNIT) or turned > len(layer.key_weight):
        return f"RoPE turns {turned} values, not a multiple of {2 * _UNIT} within a head"
    return None


def allocate(projected: torch.Tensor, cache: attention.PagedCache) -> Outputs:
    kv_heads, size = cache.values.shape[3:]
    heads = projected.shape[1] // (2 * size) - kv_heads
    return Outputs(*projected.new_empty(2, len(projected), heads, size))


def reference(
    heads: torch.Tensor, weight: torch.Tensor, positions: torch.Tensor, layer: Layer
) -> torch.Tensor:
    normed = fused_add_rms_norm.reference(
        heads, fused_add_rms_norm.Norm(None, weight, layer.eps)
    ).values
    half = len(layer.axes)
    rows = positions[layer.axes.long()].T.repeat(1, 2)
    cosines, sines = layer.table.gather(0, rows)[:, None].float().chunk(2, dim=-1)
    first, second, rest = normed.split([half, half, len(weight) - 2 * half], dim=-1)
    turned = first * cosines - second * sines, second * cosines + first * sines
    return torch.cat((*turned, rest), dim=-1).half()


def _by_head(projected: torch.Tensor, cache: attention.PagedCache) -> Sequence[torch.Tensor]:
    """What comes before the keys, the keys, and the values."""
    kv_heads, size = cache.values.shape[3:]
    return projected.unflatten(1, (-1, size)).tensor_split([-2 * kv_heads, -kv_heads], dim=1)


def _write(
    cache: attention.PagedCache, keys: torch.Tensor, values: torch.Tensor, slots: torch.Tensor
) -> None:
    tokens = min(len(slots), len(keys))
    attention.write(cache, keys[:tokens], values[:tokens], slots[:tokens])


def apply_into(
    out: Outputs,
    projected: torch.Tensor,
    positions: torch.Tensor,
    layer: Layer,
    cache: attention.PagedCache,
    slots: torch.Tensor,
    fused: bool,
) -> None:
    """`projected` has each query head and its gate, then the key heads, then the value heads.

    `positions` are [token] or [axis, token]. `slots` may be more or fewer than the tokens.
    """
    device, norms = projected.device, layer[:3]
    rotation = positions.expand(_AXES, -1), layer.axes, layer.table
    if fused and projected.is_cuda:
        devices.launch("rotary.fused", device, projected, norms, rotation, cache, slots, *out)
        return
    pairs, keys, values = _by_head(projected, cache)
    if projected.is_cuda:
        keys = keys.new_empty(keys.shape)
        devices.launch("rotary.norm", device, projected, norms, *out, keys)
        devices.launch("rotary.turn", device, rotation, out.queries, keys)
    else:
        queries = attention.with_overflow(pairs[:, ::2], keys, values)
        out.queries.copy_(reference(queries, layer.query_weight, rotation[0], layer))
        out.gates.copy_(pairs[:, 1::2])
        keys = reference(keys, layer.key_weight, rotation[0], layer)
    _write(cache, keys, values, slots)


def apply_ungated_into(
    queries: torch.Tensor | None,
    projected: torch.Tensor,
    positions: torch.Tensor,
    layer: Layer,
    cache: attention.PagedCache,
    slots: torch.Tensor,
) -> None:
    """`projected` has no gates, and with no `queries` only keys and values."""
    rotation = positions.expand(_AXES, -1), layer.axes, layer.table
    if projected.is_cuda:
        inputs = devices.rows(projected), layer[:3], rotation
        devices.launch("rotary.fused", projected.device, *inputs, cache, slots, queries, None)
        return
    heads, keys, values = _by_head(projected, cache)
    if queries is not None:
        heads = attention.with_overflow(heads, keys, values)
        queries.copy_(reference(heads, layer.query_weight, rotation[0], layer))
    _write(cache, reference(keys, layer.key_weight, rotation[0], layer), values, slots)
