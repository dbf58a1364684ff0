"""The convolution and the gated delta rule in PyTorch, a token at a time, for any sizes."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.nn import functional

from inference_patches.ops.gdn_core.arguments import (
    Accepted,
    Batch,
    Cache,
    Layer,
    ReplayedLayer,
    Tokens,
)


class _Sequence(NamedTuple):
    tokens: slice
    slot: int
    resumed: int | None  # the token of the last step behind which the history goes on, if any
    has_drafts: bool


def _sequences(batch: Batch, cache: Cache, layer: Layer) -> Iterator[_Sequence]:
    most = cache.histories.shape[1] - layer.taps.shape[1] + 2  # tokens of a step with drafts
    for at, (start, stop) in enumerate(itertools.pairwise(batch.starts.tolist())):
        length, table = int(batch.lengths[at]), batch.tables[at]
        slot = int(table[min(max(length - 1, 0) // batch.slot_tokens, len(table) - 1)])
        accepted = 1 if batch.accepted is None else int(batch.accepted[at])
        if start < stop and slot >= 0:
            yield _Sequence(
                slice(start, stop),
                slot,
                min(max(accepted, 1), most) - 1 if length > stop - start else None,
                batch.drafts is not None and bool(batch.drafts[at] >= 0) and stop - start <= most,
            )


def _convolved(inputs: torch.Tensor, taps: torch.Tensor) -> torch.Tensor:
    return functional.silu((inputs.double().unfold(0, taps.shape[1], 1) * taps).sum(dim=-1)).float()


def convolve_into(
    out: torch.Tensor, qkv: torch.Tensor, batch: Batch, cache: Cache, layer: Layer
) -> None:
    past = layer.taps.shape[1] - 1
    for tokens, slot, resumed, has_drafts in _sequences(batch, cache, layer):
        history = cache.histories[slot]
        earlier = torch.zeros_like(history[:past]) if resumed is None else history[resumed:][:past]
        inputs = torch.cat((earlier, qkv[tokens].to(history.dtype)))
        kept = inputs[1:] if has_drafts else inputs[-past:]
        history[: len(kept)] = kept
        out[tokens] = _convolved(inputs, layer.taps)


def _gates(token: Tokens, layer: Layer) -> torch.Tensor:
    """For each head: the state's decay, and the rate at which it learns."""
    steps = functional.softplus(token.a.float() + layer.decay_biases.float())
    return torch.stack(((-layer.log_rates.exp() * steps).exp(), token.b.float().sigmoid()), dim=1)


def _advance(state: torch.Tensor, qkv: torch.Tensor, gates: torch.Tensor) -> torch.Tensor:
    heads, value_size, key_size = state.shape
    both, value = qkv.float().tensor_split([-heads * value_size])
    both = both.view(2, -1, key_size)
    unit = both * (both.square().sum(dim=-1, keepdim=True) + 1e-6).rsqrt()
    query, key = unit.repeat_interleave(heads // both.shape[1], dim=1)[:, :, None]
    decay, rate = gates.T[..., None, None]
    state *= decay
    # As rows: torch takes six times as long for a matrix times a column.
    state.addcmul_(((value.view(heads, 1, -1) - key @ state.mT) * rate).mT, key)
    return (query @ state.mT).flatten() / float(key_size**0.5)


def recur_into(out: torch.Tensor, tokens: Tokens, batch: Batch, cache: Cache, layer: Layer) -> None:
    out[int(batch.starts[-1]) :] = 0
    for own, slot, resumed, has_drafts in _sequences(batch, cache, layer):
        state = cache.states[slot].to(torch.float32, copy=has_drafts)
        if resumed is None:
            state.zero_()
        for at, row in enumerate(range(own.start, own.stop)):
            gates = _gates(Tokens(*(tensor[row] for tensor in tokens)), layer)
            out[row] = _advance(state, tokens.qkv[row], gates)
            if row == (own.start if has_drafts else own.stop - 1):
                cache.states[slot] = state
            if has_drafts:
                state.copy_(state.to(cache.states.dtype))
                if at and cache.gates is not None:
                    cache.gates[slot, at - 1] = gates


def replay(layer: ReplayedLayer, accepted: Accepted) -> None:
    (histories, states, gates), taps, tables = layer
    assert gates is not None
    for request in (request for request in accepted.requests.tolist() if request >= 0):
        drafts = min(max(int(accepted.tokens[request]) - 1, 0), gates.shape[1])
        source = target = 0 if accepted.columns is None else int(accepted.columns[request])
        if accepted.lengths is not None:
            whole, beyond = divmod(int(accepted.lengths[request]), accepted.slot_tokens)
            target, drafts = whole - 1, drafts - beyond
        if drafts < 0 or (drafts == 0 and source == target):
            continue
        slot = tables[request, source]
        state = states[slot].to(torch.float32, copy=True)
        for draft in range(drafts):
            (qkv,) = _convolved(histories[slot, draft : draft + taps.shape[1]], taps)
            _advance(state, qkv, gates[slot, draft])
            state.copy_(state.to(states.dtype))
        states[tables[request, target]] = state
