"""The convolution and the gated delta rule in PyTorch, a token at a time, for any sizes."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.nn import functional

from inference_patches.ops.gdn_core.arguments import Batch, Cache, Layer, Tokens


class _Sequence(NamedTuple):
    tokens: slice
    slots: list[int]
    resumed: int | None  # the token of the last step behind which this one starts, if any
    has_drafts: bool


def _sequences(batch: Batch, cache: Cache, layer: Layer) -> Iterator[_Sequence]:
    slots = cache.histories.shape[1] - layer.taps.shape[1] + 2
    for at, (start, stop) in enumerate(itertools.pairwise(batch.starts.tolist())):
        length, table = int(batch.lengths[at]), batch.tables[at].tolist()
        first = min(max(length - 1, 0) // batch.slot_tokens, len(table) - slots)
        accepted = 1 if batch.accepted is None else int(batch.accepted[at])
        if start < stop and table[first] >= 0:
            yield _Sequence(
                slice(start, stop),
                table[first : first + slots],
                min(max(accepted, 1), slots) - 1 if length > stop - start else None,
                batch.drafts is not None and bool(batch.drafts[at] >= 0) and stop - start <= slots,
            )


def convolve_into(
    out: torch.Tensor, qkv: torch.Tensor, batch: Batch, cache: Cache, layer: Layer
) -> None:
    past = layer.taps.shape[1] - 1
    for tokens, slots, resumed, has_drafts in _sequences(batch, cache, layer):
        history = cache.histories[slots[0]]
        earlier = torch.zeros_like(history[:past]) if resumed is None else history[resumed:][:past]
        inputs = torch.cat((earlier, qkv[tokens].to(history.dtype)))
        kept = inputs[1:] if has_drafts else inputs[-past:]
        history[: len(kept)] = kept
        windows = inputs.double().unfold(0, past + 1, 1)
        out[tokens] = functional.silu((windows * layer.taps).sum(dim=-1))


def _advance(state: torch.Tensor, token: Tokens, layer: Layer) -> torch.Tensor:
    heads, value_size, key_size = state.shape
    both, value = token.qkv.float().tensor_split([-heads * value_size])
    both = both.view(2, -1, key_size)
    unit = both * (both.square().sum(dim=-1, keepdim=True) + 1e-6).rsqrt()
    query, key = unit.repeat_interleave(heads // both.shape[1], dim=1)[..., None]
    steps = functional.softplus(token.a.float() + layer.decay_biases.float())
    state *= (-layer.log_rates.exp() * steps).exp()[:, None, None]
    surprise = (value.view(heads, -1, 1) - state @ key) * token.b.float().sigmoid()[:, None, None]
    state += surprise * key.mT
    return (state @ query).flatten() / float(key_size**0.5)


def recur_into(out: torch.Tensor, tokens: Tokens, batch: Batch, cache: Cache, layer: Layer) -> None:
    out[int(batch.starts[-1]) :] = 0
    for own, slots, resumed, has_drafts in _sequences(batch, cache, layer):
        state = cache.states[slots[resumed or 0]].to(torch.float32, copy=True)
        if resumed is None:
            state.zero_()
        for row in range(own.start, own.stop):
            out[row] = _advance(state, Tokens(*(tensor[row] for tensor in tokens)), layer)
            if has_drafts:
                state.copy_(cache.states[slots[row - own.start]].copy_(state))
        if not has_drafts:
            cache.states[slots[0]] = state
