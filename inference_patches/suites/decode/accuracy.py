"""Each unfused operator against FP64, and each fusion against those operators' bits."""

import itertools
from collections.abc import Iterator

import torch
from torch.nn import functional

from inference_patches import envs
from inference_patches.formats.quantize import pack
from inference_patches.ops import (
    act_and_mul,
    attention,
    fused_add_rms_norm,
    fused_linear,
    gdn_core,
    gdn_projection,
    linear,
    rotary,
)
from inference_patches.suites.attention.samples import RANK_OF_27B, sample
from inference_patches.suites.decode import samples
from inference_patches.suites.support.checks import Check, GuardedOutput, close_to_fp64, same_bits
from inference_patches.suites.support.weights import random_activations, random_stored

_ONE_ROUNDING, _TWO_ROUNDINGS = 1.5, 2.5
_FORMATS = ("fp8", "fp8_block", "nvfp4", "fp16", "int4 g32 zeros", "int8")
_ROWS = {"cuda": 2224, "cpu": 48}


def _normed(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    x = x.double()
    return x / (x.square().mean(-1, keepdim=True) + samples.EPS).sqrt() * (1 + weight.double())


def _check_elementwise(device: torch.device) -> Iterator[Check]:
    x, norm = samples.norm_sample(5, samples.HIDDEN, device)
    assert norm.residual is not None
    out = GuardedOutput(len(x), x.shape[1], device)
    fused_add_rms_norm.norm_into(
        fused_add_rms_norm.Normed(out.target(), fused_add_rms_norm.allocate_sum(x)), x, norm
    )
    exact = _normed(x.double() + norm.residual, norm.weight)
    yield close_to_fp64("add + norm", out.result(), exact, _ONE_ROUNDING)
    gate, up = x.double().chunk(2, dim=1)
    exact = gate / (1 + (-gate).exp()) * up
    yield close_to_fp64("SiLU x up", act_and_mul.activate(x), exact, _ONE_ROUNDING)


def _check_linears(format: str, device: torch.device) -> Iterator[Check]:
    weight = pack(random_stored(format, _ROWS[device.type], samples.HIDDEN, device))
    ba = pack(random_stored("fp16", 24, samples.HIDDEN, device))
    for tokens in (1, 3, 16, 40):
        x, norm = samples.norm_sample(tokens, samples.HIDDEN, device)
        fused, unfused = (
            [part for gated in (False, True) for part in run(x, norm, weight, gated)]
            for run in (fused_linear.fused_linear, fused_linear.unfused)
        )
        fused += gdn_projection.project_stream(x, norm, weight, ba)
        unfused += [unfused[0], *fused_linear.unfused(x, norm, ba, False)]
        yield same_bits(f"norm + {format} + SiLU M={tokens} = unfused", fused, unfused)

    x = random_activations(100, samples.HIDDEN, device)
    with envs.BATCH_INVARIANT.turned_on():
        alone, *batched = (
            torch.cat([linear.linear(rows, weight) for rows in x.split(tokens)])
            for tokens in (1, 7, 13, 30, 64, 100)
        )
    yield same_bits(f"{format} invariant at M=1 to 100", batched, [alone] * len(batched))


def _exact_gdn(inputs: samples.GdnSample, convolved: torch.Tensor) -> list[torch.Tensor]:
    """The convolution, and the recurrence on `convolved`."""
    (qkv, b, a), _, batch, cache, layer = inputs
    size, heads = gdn_core.KEY_SIZE, b.shape[1]
    both, values = convolved.double().unflatten(1, (-1, size)).tensor_split([-heads], dim=1)
    both = both / (both.square().sum(-1, keepdim=True) + 1e-6).sqrt()
    queries, keys = both.repeat_interleave(2 * heads // both.shape[1], dim=1).chunk(2, dim=1)
    steps = (1 + (a.double() + layer.decay_biases.double()).exp()).log()
    decays, rates = (-layer.log_rates.double().exp() * steps).exp(), b.double().sigmoid()
    sums, outputs = [], []
    for (slot, *_), (start, stop) in zip(
        batch.tables.tolist(), itertools.pairwise(batch.starts.tolist()), strict=True
    ):
        window = torch.cat((cache.histories[slot], qkv[start:stop])).double().T
        sums.append(functional.conv1d(window, layer.taps.double()[:, None], groups=len(window)).T)
        state = cache.states[slot].double()
        for t in range(start, stop):
            state = state * decays[t, :, None, None]
            surprise = values[t] - torch.einsum("hvk,hk->hv", state, keys[t])
            state = state + torch.einsum("h,hv,hk->hvk", rates[t], surprise, keys[t])
            outputs.append(torch.einsum("hvk,hk->hv", state, queries[t]).flatten() / size**0.5)
    return [functional.silu(torch.cat(sums)), torch.stack(outputs)]


def _check_gdn(device: torch.device) -> Iterator[Check]:
    inputs = samples.gdn_sample([1, 15, 16, 17, 70], device)
    own = inputs.with_own_cache()
    tokens, norm, state = own.tokens, own.norm, own[2:]
    convolved, heads = (
        GuardedOutput(len(t), t.shape[1], device, torch.float32) for t in (tokens.qkv, norm.z)
    )
    gdn_core.convolve_into(convolved.target(), tokens.qkv, *state)
    gdn_core.recur_into(heads.target(), tokens._replace(qkv=convolved.target()), *state)
    exact = _exact_gdn(inputs, convolved.target())
    yield close_to_fp64("GDN convolution", convolved.result().half(), exact[0], _ONE_ROUNDING)
    yield close_to_fp64("GDN recurrence", heads.result().half(), exact[1], _ONE_ROUNDING)

    for drafts, sequences in ((0, 1), (0, 9), (3, 4), (15, 2)):
        inputs = samples.gdn_sample([1 + drafts] * sequences, device, drafts)
        if drafts:
            accepted = torch.arange(1, sequences + 1, dtype=torch.int32, device=device)
            batch = inputs.batch._replace(accepted=accepted, drafts=accepted * 0 + drafts)
            inputs = inputs._replace(batch=batch)
        results = []
        for step_into in (gdn_core.step_into, gdn_core.unfused_step_into):
            out, own = (
                GuardedOutput(sequences * (1 + drafts), norm.z.shape[1], device),
                inputs.with_own_cache(),
            )
            step_into(out.target(), *own)
            results.append([out.result(), own.cache.histories, own.cache.states])
        yield same_bits(f"GDN step of {sequences} x {1 + drafts} = unfused", *results)


def _check_rotary(e4m3: bool, device: torch.device) -> Iterator[Check]:
    projected, positions, layer, cache, slots = samples.rotary_sample(9, device, e4m3)
    results = []
    for fused in (True, False):
        out = rotary.allocate(projected, cache)
        own = cache._replace(values=cache.values.clone())
        rotary.apply_into(out, projected, positions, layer, own, slots, fused)
        results.append([*out, own.values.half()])
    yield same_bits(f"Q/K norm + RoPE + {'E4M3' if e4m3 else 'FP16'} write = unfused", *results)
    if e4m3:
        return
    half = len(layer.axes)
    exact = _normed(projected.view(9, -1, RANK_OF_27B.size)[:, :-2:2], layer.query_weight)
    for at, axis in enumerate(layer.axes.tolist()):
        cosine, sine = layer.table[positions[axis]].T[[at, half + at], :, None]
        first, second = exact[..., at].clone(), exact[..., half + at].clone()
        exact[..., at] = first * cosine - second * sine
        exact[..., half + at] = second * cosine + first * sine
    yield close_to_fp64("Q norm + RoPE", results[0][0], exact, _TWO_ROUNDINGS)


def _check_output_gate(device: torch.device) -> Check:
    queries, cache, batch, scale, _ = sample(RANK_OF_27B, [(1, 300), (3, 40)], False, device)
    gates, fused, unfused = (torch.randn_like(queries) for _ in range(3))
    attention.decode_into(fused, queries, cache, batch, scale, 3, gates)
    attention.decode_into(unfused, queries, cache, batch, scale, 3)
    rows = unfused.flatten(1)
    act_and_mul.product_into(rows, rows, gates.flatten(1), silu=False)
    return same_bits("attention + gate = unfused", [fused], [unfused])


def verify(device: torch.device) -> Iterator[Check]:
    samples.prepare(device)
    yield from _check_elementwise(device)
    for format in _FORMATS:
        yield from _check_linears(format, device)
    yield from _check_gdn(device)
    for e4m3 in (False, True):
        yield from _check_rotary(e4m3, device)
    yield _check_output_gate(device)
