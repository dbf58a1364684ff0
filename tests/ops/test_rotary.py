import pytest
import torch
from transformers import Qwen3_5TextConfig
from transformers.models.qwen3_5 import modeling_qwen3_5

from inference_patches.ops import act_and_mul, attention, rotary
from inference_patches.suites.attention.samples import RANK_OF_27B, Heads, sample
from inference_patches.suites.decode.samples import rotary_sample
from tests.oracles.weights import roundings
from tests.support.tensors import ON_KERNELS, poisoned, same_bits

SHAPES = pytest.mark.parametrize(
    ("heads", "sections"),
    [
        (RANK_OF_27B, (11, 11, 10)),
        (Heads(8, 4, 64, 16), (4, 2, 2)),
        (Heads(3, 1, 128, 16), (24, 20, 20)),
    ],
)


def applied(inputs, fused):
    projected, positions, layer, cache, slots = inputs
    cache = cache._replace(values=cache.values.clone())
    shape = rotary.allocate(projected, cache).queries.shape
    rows, guards = zip(
        *(poisoned(shape[0], shape[1:].numel(), projected.device) for _ in range(2)), strict=True
    )
    out = rotary.Outputs(*(tensor.view(shape) for tensor in rows))
    rotary.apply_into(out, projected, positions, layer, cache, slots, fused)
    assert all(intact() for intact in guards)
    return *out, cache.values


def with_padding(inputs):
    inputs.slots[5] = -1
    return inputs._replace(slots=inputs.slots[:-2])


@SHAPES
@pytest.mark.parametrize("has_axes", [True, False])
def test_agrees_with_transformers(device, heads, sections, has_axes):
    inputs = rotary_sample(37, device, heads=heads, sections=sections)
    parameters = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)}
    parameters["partial_rotary_factor"] = 2 * sum(sections) / heads.size
    config = Qwen3_5TextConfig(head_dim=heads.size, rope_parameters=parameters)
    rope = modeling_qwen3_5.Qwen3_5TextRotaryEmbedding(config)
    angles = torch.arange(len(inputs.layer.table))[:, None] * rope.inv_freq
    inputs.layer.table.copy_(torch.cat((angles.cos(), angles.sin()), dim=1))
    inputs = inputs if has_axes else inputs._replace(positions=inputs.positions[0])
    queries, gates, cache = (tensor.cpu() for tensor in applied(inputs, fused=True))

    by_head = inputs.projected.cpu().view(37, -1, heads.size)
    pairs, keys, values = by_head.split([2 * heads.queries, heads.kv, heads.kv], dim=1)
    normed = []
    for rows, weight in zip((pairs[:, ::2], keys), inputs.layer[:2], strict=True):
        norm = modeling_qwen3_5.Qwen3_5RMSNorm(heads.size)
        norm.weight.data = weight.cpu().float()
        normed.append(norm(rows.float()[None]).detach())
    turns = rope(normed[0], inputs.positions.cpu().expand(3, -1)[:, None])
    exact = modeling_qwen3_5.apply_rotary_pos_emb(*normed, *turns, unsqueeze_dim=2)
    slots = inputs.slots.cpu()
    written = cache[slots // heads.block_size, :, slots % heads.block_size]
    assert roundings(queries, exact[0][0].double()) <= 2.5
    assert roundings(written[:, 0], exact[1][0].double()) <= 2.5
    assert gates.equal(pairs[:, 1::2]) and written[:, 1].equal(values)
    assert cache.count_nonzero() == written.count_nonzero()


def test_sections_that_are_not_interleaved_follow_each_other():
    assert rotary.frequency_axes([2, 3, 1], interleaved=False).tolist() == [0, 0, 1, 1, 1, 2]


@ON_KERNELS
@SHAPES
@pytest.mark.parametrize("e4m3", [False, True])
def test_the_fused_launch_keeps_every_bit(device, heads, sections, e4m3):
    inputs = with_padding(rotary_sample(300, device, e4m3, heads, sections))
    fused, unfused = applied(inputs, True), applied(inputs, False)
    assert all(same_bits(a.half(), b.half()) for a, b in zip(fused, unfused, strict=True))


@SHAPES
@pytest.mark.parametrize("e4m3", [False, True])
def test_padding_is_not_written_to_the_cache(device, heads, sections, e4m3):
    *_, cache = applied(with_padding(rotary_sample(300, device, e4m3, heads, sections)), True)
    assert cache[:, 0].flatten(2).any(dim=2).sum() == 297


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("part", ["key", "value"])
def test_an_overflow_that_an_e4m3_cache_would_hide_reaches_its_own_queries(device, fused, part):
    heads = RANK_OF_27B._replace(queries=6, kv=2)
    inputs = rotary_sample(3, device, e4m3=True, heads=heads)
    inputs.projected.view(3, -1, heads.size)[1, {"key": -3, "value": -1}[part], 77] = torch.inf
    out = rotary.allocate(inputs.projected, inputs.cache)
    rotary.apply_into(out, *inputs, fused)
    assert out.queries.isnan().any(dim=2).nonzero().tolist() == [[1, 3], [1, 4], [1, 5]]


def test_attentions_own_gate_has_the_bits_of_act_and_mul(device):
    queries, cache, batch, scale, _ = sample(RANK_OF_27B, [(1, 900), (4, 33), (2, 2)], True, device)
    gates = 3 * torch.randn_like(queries)
    fused, plain = torch.full_like(queries, torch.nan), torch.empty_like(queries)
    attention.decode_into(fused, queries, cache, batch, scale, 4, gates)
    attention.decode_into(plain, queries, cache, batch, scale, 4)
    assert roundings(fused, (plain.double() * gates.double().sigmoid()).cpu()) <= 1.1
    act_and_mul.product_into(plain.flatten(1), plain.flatten(1), gates.flatten(1), silu=False)
    assert same_bits(fused, plain)


@SHAPES
@pytest.mark.parametrize("e4m3", [False, True])
@pytest.mark.parametrize("has_queries", [True, False])
def test_a_projection_with_no_gates_gets_the_same_bits(device, heads, sections, e4m3, has_queries):
    inputs = rotary_sample(9, device, e4m3, heads, sections)
    queries, _, written = applied(inputs, fused=False)
    by_head = inputs.projected.view(9, -1, heads.size)
    pairs, rest = by_head.split([2 * heads.queries, 2 * heads.kv], dim=1)
    rows = torch.cat((pairs[:, ::2], rest), dim=1).flatten(1)
    out, intact = poisoned(9, queries[0].numel(), device)
    if has_queries:
        rotary.apply_ungated_into(out.view_as(queries), rows, *inputs[1:])
        assert same_bits(out.view_as(queries), queries) and intact()
    else:  # from rows that lie apart
        rotary.apply_ungated_into(None, rows[:, out.shape[1] :], *inputs[1:])
    assert same_bits(inputs.cache.values.half(), written.half())
