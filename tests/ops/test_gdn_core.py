import itertools

import pytest
import torch
from torch.nn import functional
from transformers.models.qwen3_5 import modeling_qwen3_5

from inference_patches.ops import gdn_core
from inference_patches.suites.decode.samples import gdn_sample
from inference_patches.suites.support import timing
from tests.oracles.weights import roundings
from tests.support.tensors import ON_KERNELS, poisoned, same_bits, sized, slow_to_emulate

ROUTES = pytest.mark.parametrize("route", [gdn_core.step_into, gdn_core.unfused_step_into])
STATE_TYPES = pytest.mark.parametrize("state_type", [torch.float32, torch.float16])


def stepped(route, sample):
    out, intact = poisoned(*sample.norm.z.shape, sample.norm.z.device)
    route(out, *sample)
    assert intact()
    return out


def with_batch(sample, **fields):
    like = sample.batch.starts
    tensors = {name: like.new_tensor(v) for name, v in fields.items() if isinstance(v, list)}
    return sample._replace(batch=sample.batch._replace(**fields | tensors))


def part(sample, start, stop, **fields):
    """Some tokens of a sample with one sequence, on the same cache."""
    tokens = gdn_core.Tokens(*(tensor[start:stop] for tensor in sample.tokens))
    sample = sample._replace(tokens=tokens, norm=sample.norm._replace(z=sample.norm.z[start:stop]))
    bounds = {"starts": [0, stop - start], "lengths": [9 + stop], "longest": stop - start}
    return with_batch(sample, **bounds | fields)


def caches_equal(first, second):
    pairs = zip(first.cache, second.cache, strict=True)
    return all(a is b is None or same_bits(a, b) for a, b in pairs)


@pytest.mark.parametrize(
    ("counts", "heads"), [([1, 15, 16, 17, 0, 2, 33], (4, 12)), ([300], (1, 2))]
)
@pytest.mark.parametrize("fresh", [False, True])
def test_agrees_with_the_chunked_rule_of_transformers(device, counts, heads, fresh):
    sample = gdn_sample(counts, device, heads=heads)
    if fresh:
        sample = with_batch(sample, lengths=counts)
        for stored in sample.cache[:2]:
            stored.fill_(torch.nan)
    (qkv, b, a), norm, batch, cache, layer = sample
    histories, states = (stored.nan_to_num().cpu().float() for stored in cache[:2])
    (convolved, intact), (out, also_intact) = (
        poisoned(*t.shape, device, torch.float32) for t in (qkv, norm.z)
    )
    gdn_core.convolve_into(convolved, qkv, batch, cache, layer)
    gdn_core.recur_into(out, gdn_core.Tokens(convolved, b, a), batch, cache, layer)
    assert intact() and also_intact()

    g = (-layer.log_rates.exp() * functional.softplus(a.float() + layer.decay_biases)).cpu()
    bounds = itertools.starmap(slice, itertools.pairwise(batch.starts.tolist()))
    for (slot,), own in zip(batch.tables.tolist(), bounds, strict=True):
        if own.start == own.stop:
            assert cache.states[slot].nan_to_num().cpu().equal(states[slot])
            continue
        inputs = torch.cat((histories[slot], qkv[own].cpu())).double()
        sums = functional.conv1d(inputs.T, layer.taps.cpu().double()[:, None], groups=qkv.shape[1])
        assert roundings(convolved[own].half(), functional.silu(sums.T)) <= 1.5
        assert cache.histories[slot].cpu().equal(inputs[-3:].half())

        by_head = convolved[None, own].cpu().float().unflatten(2, (-1, 128))
        q, k, v = by_head.split([heads[0], *heads], dim=2)
        expected, state = modeling_qwen3_5.torch_chunk_gated_delta_rule(
            *(tensor.repeat_interleave(heads[1] // heads[0], dim=2) for tensor in (q, k)),
            v,
            g[None, own],
            b[None, own].cpu().float().sigmoid(),
            initial_state=states[slot, None].mT,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )
        assert roundings(out[own].half(), expected[0].flatten(1).double()) <= 1.5
        torch.testing.assert_close(cache.states[slot].cpu(), state[0].mT, rtol=1e-4, atol=1e-4)


@ROUTES
@pytest.mark.parametrize("loud", ["state", "convolution"])
@pytest.mark.parametrize("count", [1, 20])
def test_what_is_beyond_fp16_before_a_norm_gives_fp64s_result(device, route, loud, count):
    sample = gdn_sample([count], device)
    (qkv, b, a), norm, _, cache, layer = sample
    if loud == "state":
        cache.states.mul_(1e7)
    else:
        qkv.mul_(8000), layer.taps.mul_(30)
    window = torch.cat((cache.histories[0], qkv)).double().T
    sums = functional.conv1d(window, layer.taps.double()[:, None], groups=len(window)).T
    q, k, v = functional.silu(sums).unflatten(1, (-1, 128)).split([4, 4, 12], dim=1)
    q, k = (functional.normalize(t, dim=2).repeat_interleave(3, dim=1) for t in (q, k))
    rates = layer.log_rates.double().exp() * functional.softplus(a.double() + layer.decay_biases)
    state, readouts = cache.states[0].double(), []
    for t in range(count):
        state = state * (-rates[t]).exp()[:, None, None]
        surprise = (v[t] - (state @ k[t, ..., None])[..., 0]) * b[t, :, None].double().sigmoid()
        state = state + surprise[..., None] * k[t, :, None]
        readouts.append((state @ q[t, ..., None])[..., 0] / 128**0.5)
    readouts = torch.stack(readouts)
    assert (readouts if loud == "state" else sums).abs().max() > 1e5
    normed = functional.rms_norm(readouts, [128], norm.weight.double(), norm.eps).flatten(1)
    exact = normed * functional.silu(norm.z.double())
    assert roundings(stepped(route, sample), exact.cpu()) <= 1.5


def test_the_chunks_of_a_prompt_change_no_bit(device):
    whole = gdn_sample([100], device)
    chunked = whole.with_own_cache()
    cuts = itertools.pairwise([0, 37, 38, 40, 48, 100])
    chunks = [stepped(gdn_core.step_into, part(chunked, *cut)) for cut in cuts]
    assert same_bits(torch.cat(chunks), stepped(gdn_core.step_into, whole))
    assert caches_equal(chunked, whole)


@STATE_TYPES
@pytest.mark.parametrize("heads", [(4, 12), (2, 2), (1, 4)])
@pytest.mark.parametrize(
    "counts",
    [[1, 8, 0, 3, 5, 1] * 40, [13, 16, 0, 9, 1, 15] * 10, [1, 0, 1] * 20],
    ids=["drafts", "lookup", "one"],
)
@ON_KERNELS
@slow_to_emulate(lambda heads: heads == (4, 12))
def test_the_fused_step_keeps_every_bit_of_a_mixed_batch(device, state_type, heads, counts):
    counts = sized(device, counts, counts[:8])
    fused = gdn_sample(counts, device, 15, heads, state_type)
    fused = with_batch(
        fused,
        lengths=[count + at % 4 for at, count in enumerate(counts)],
        accepted=[1 + 5 * at % 16 for at in range(len(counts))],
        drafts=[count - 1 if at % 5 else -1 for at, count in enumerate(counts)],
    )
    fused = fused._replace(norm=fused.norm._replace(activation=["silu", "sigmoid"][heads[0] % 2]))
    assert gdn_core.is_one_launch(fused.batch, fused.cache)
    fused.cache.gates.normal_()
    unfused = fused.with_own_cache()
    for _ in range(3):
        out = stepped(gdn_core.step_into, fused)
        assert same_bits(out, stepped(gdn_core.unfused_step_into, unfused))
        assert caches_equal(fused, unfused)


@ROUTES
@pytest.mark.parametrize(("length", "column"), [(16, 0), (17, 1), (48, 2)])
def test_a_sequence_uses_the_slot_in_which_its_context_ends(device, route, length, column):
    sample = gdn_sample([1, 1, 1], device)
    moving = part(sample, 0, 1, tables=[[2, 0, 1]], lengths=[length], slot_tokens=16)
    fixed = with_batch(moving.with_own_cache(), tables=[[[2, 0, 1][column]]])
    assert same_bits(stepped(route, moving), stepped(route, fixed)) and caches_equal(moving, fixed)


@ROUTES
def test_a_graph_of_four_rows_serves_fewer_and_its_padding_touches_no_state(device, route):
    sample = gdn_sample([1] * 4, device)
    out = torch.empty_like(sample.norm.z, memory_format=torch.contiguous_format)
    tables = sample.batch.tables.clone()

    def step():
        route(out, *sample)

    replay = timing.capture(step).replay if device.type == "cuda" else step
    for live in (4, 3, 1, 4):
        sample.batch.starts.copy_(torch.arange(5).clamp(max=live))
        sample.batch.tables.copy_(tables)[live:] = -1
        sample.tokens.qkv.normal_()[live:] = torch.nan
        alone = sample.with_own_cache()
        rows = [
            stepped(route, part(alone, at, at + 1, tables=tables[at, None])) for at in range(live)
        ]
        out.fill_(torch.nan)
        replay()
        assert same_bits(out[:live], torch.cat(rows)) and not out[live:].any()
        assert caches_equal(sample, alone)
