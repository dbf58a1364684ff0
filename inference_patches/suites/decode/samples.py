"""Random inputs, by default in the shapes of one TP4 rank of the 27B model."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from inference_patches.ops import attention, fused_linear, gdn_core, gdn_projection, rotary
from inference_patches.ops.fused_add_rms_norm import Norm
from inference_patches.suites.attention.samples import RANK_OF_27B, Heads
from inference_patches.suites.support.weights import random_activations

HIDDEN, EPS = 5120, 1e-6
_POSITIONS = 500


def prepare(device: torch.device) -> None:
    for operator in (fused_linear, gdn_projection, gdn_core, rotary):
        operator.prepare(device)


def norm_sample(tokens: int, width: int, device: torch.device) -> tuple[torch.Tensor, Norm]:
    residual = 3 * torch.randn(tokens, width, device=device)
    residual[:, 0] *= 100  # real streams have such channels
    weight = random_activations(1, width, device)[0] / 4
    return random_activations(tokens, width, device), Norm(residual, weight, EPS)


class GdnSample(NamedTuple):
    tokens: gdn_core.Tokens
    norm: gdn_core.OutputNorm
    batch: gdn_core.Batch
    cache: gdn_core.Cache
    layer: gdn_core.Layer

    def with_own_cache(self) -> "GdnSample":
        histories, states, gates = self.cache
        own = histories.clone(), states.clone(), None if gates is None else gates.clone()
        return self._replace(cache=gdn_core.Cache(*own))


def gdn_sample(
    counts: Sequence[int],
    device: torch.device,
    max_drafts: int = 0,
    heads: tuple[int, int] = (4, 12),
    state_type: torch.dtype = torch.float32,
) -> GdnSample:
    """Sequences of so many tokens, which all go on from a context, in shuffled slots."""
    (key_heads, value_heads), size, total = heads, gdn_core.KEY_SIZE, sum(counts)
    widths = [(2 * key_heads + value_heads) * size, value_heads * size]
    qkv, z = random_activations(total, sum(widths), device).split(widths, dim=1)
    b, a = (2 * random_activations(total, 2 * value_heads, device)).chunk(2, dim=1)
    slots = len(counts)
    tables = torch.randperm(slots, dtype=torch.int32, device=device).view(len(counts), -1)
    starts = tables.new_tensor([0, *itertools.accumulate(counts)])
    batch = gdn_core.Batch(starts, starts.diff() + 9, tables, None, None, 4096, max(counts))
    cache = gdn_core.with_gates(
        torch.randn(slots, gdn_core.TAPS - 1 + max_drafts, widths[0], device=device).half(),
        torch.randn(slots, value_heads, size, size, device=device).to(state_type),
    )
    log_rates, biases = torch.randn(2, value_heads, device=device)
    taps = random_activations(widths[0], gdn_core.TAPS, device) / 2
    norm = gdn_core.OutputNorm(z, 1 + random_activations(1, size, device)[0] / 4, EPS, "silu")
    layer = gdn_core.Layer(taps, log_rates - 2, biases.half())
    return GdnSample(gdn_core.Tokens(qkv, b, a), norm, batch, cache, layer)


class RotarySample(NamedTuple):
    projected: torch.Tensor
    positions: torch.Tensor
    layer: rotary.Layer
    cache: attention.PagedCache
    slots: torch.Tensor


def rotary_sample(
    tokens: int,
    device: torch.device,
    e4m3: bool = False,
    heads: Heads = RANK_OF_27B,
    sections: Sequence[int] = (11, 11, 10),
) -> RotarySample:
    angles = 7 * torch.rand(_POSITIONS, sum(sections), device=device)
    query_weight, key_weight = random_activations(2, heads.size, device) / 4
    table = torch.cat((angles.cos(), angles.sin()), dim=1).half()
    axes = rotary.frequency_axes(sections, interleaved=True).to(device)
    blocks = tokens // heads.block_size + 2
    shape = (blocks, 2, heads.block_size, heads.kv, heads.size)
    values = torch.zeros(shape, dtype=torch.uint8 if e4m3 else torch.float16, device=device)
    return RotarySample(
        random_activations(tokens, 2 * (heads.queries + heads.kv) * heads.size, device),
        torch.randint(_POSITIONS, (3, tokens + 1), device=device)[:, :tokens],
        rotary.Layer(query_weight, key_weight, EPS, axes, table),
        attention.PagedCache(values, *0.01 + torch.rand(2, heads.kv, device=device) / 20),
        torch.randperm(blocks * heads.block_size, device=device)[:tokens],
    )
