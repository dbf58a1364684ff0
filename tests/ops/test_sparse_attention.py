import itertools

import pytest
import torch
from transformers.models.qwen4_exp import modeling_qwen4_exp as modeling

from inference_patches.formats.stored_linear import to_e4m3
from inference_patches.ops import attention, rotary, sparse_attention
from inference_patches.ops.sparse_attention import HEADS, RING_WIDTH, SIZE, SPAN, Rows, Tokens
from tests.oracles.attention import exact_attention
from tests.oracles.weights import roundings
from tests.support.tensors import poisoned, same_bits

PAGE = 48


@pytest.fixture(autouse=True)
def prepared(device):
    sparse_attention.prepare(device)


def nan_blocks(count, *shape, device):
    """Apart in memory, as the pages of one layer are."""
    return torch.full((count, 2, *shape), torch.nan, dtype=torch.half, device=device)[:, 1]


def shuffled_tables(lengths, device):
    pages = max(lengths) // PAGE + 1
    return torch.randperm(len(lengths) * pages, device=device).int().view(-1, pages)


def batch(ranges, device, padding=2):
    """`ranges` has the places of each sequence's tokens."""
    sequences = [s for s, places in enumerate(ranges) for _ in places] + [0] * padding
    starts = [0, *itertools.accumulate(map(len, ranges))]
    places = [*itertools.chain(*ranges), *[-1] * padding]
    sequences, places, starts = (
        torch.tensor(t, device=device) for t in (sequences, places, starts)
    )
    return Tokens(sequences.int(), places, starts.int())


def normed_and_turned(rows, weight, positions, layer):
    norm = modeling.Qwen4ExpTextRMSNorm(SIZE)
    norm.weight.data = weight.float()
    turns = layer.table[positions[layer.axes.long()].T, :].float()  # [token, frequency, 2 x 32]
    cos, sin = (half.diagonal(dim1=1, dim2=2).repeat(1, 2)[None] for half in turns.chunk(2, dim=2))
    turned = modeling.apply_rotary_pos_emb(
        norm(rows.float())[None], cos=cos, sin=sin, unsqueeze_dim=2
    )
    return turned[0].detach().double().cpu()


@pytest.mark.parametrize(("capacity", "rejected"), [(4, 0), (8, 3)])
def test_keys_are_those_of_transformers_wherever_the_steps_are_cut(device, capacity, rejected):
    """After each step's tokens come `rejected` drafts, which the next step overwrites."""
    cuts = [[0, 1, 2, 3, 4, 5, 7, 61, 62, 100], [0, 50, 50, 53, 54, 55, 60, 61, 99, 100]]
    angles = 7 * torch.rand(500, 32, device=device)
    table = torch.cat((angles.cos(), angles.sin()), dim=1).half()
    axes = rotary.frequency_axes((11, 11, 10), interleaved=True).to(device)
    layer = rotary.Layer(*(torch.randn(2, SIZE, device=device) / 4).half(), 1e-6, axes, table)
    projected = torch.randn(2, 104, (HEADS + 1) * SIZE, device=device).half()
    positions = torch.randint(500, (3, 2, 104), device=device)
    tables, rings = (
        shuffled_tables([104, 104], device),
        torch.tensor([[2], [1]], device=device).int(),
    )
    keys = nan_blocks(tables.numel(), PAGE // SPAN, SIZE, device=device)
    ring = nan_blocks(3, capacity, RING_WIDTH, device=device)

    for bounds in zip(*map(itertools.pairwise, cuts), strict=True):
        ranges = [range(start, stop + rejected * (stop > start)) for start, stop in bounds]
        tokens = batch(ranges, device)
        sequence, place = tokens.sequences.long(), tokens.places
        stops, ends = (
            place.new_tensor(t)[sequence]
            for t in ([b[1] for b in bounds], [r.stop for r in ranges])
        )
        inputs = projected[sequence, place].where((place < stops)[:, None], 9)
        key_slots = (tables[sequence, place // PAGE] * PAGE + place % PAGE) // SPAN
        ring_slots = rings[sequence, 0] * capacity + place % capacity
        queries = sparse_attention.write_index(
            inputs,
            own := positions[:, sequence, place].contiguous(),
            layer,
            tokens,
            Rows(ring, rings, ring_slots.where((place >= 0) & (place + capacity >= ends), -1)),
            Rows(keys, tables, key_slots.where((place >= 0) & (place % SPAN == SPAN - 1), -1)),
        )
        heads = inputs.view(-1, HEADS + 1, SIZE)[:, :HEADS]
        assert roundings(queries, normed_and_turned(heads, layer.query_weight, own, layer)) <= 2.5

    for sequence in range(2):
        means = (
            projected[sequence, :100, -SIZE:].double().view(-1, SPAN, SIZE).mean(1, keepdim=True)
        )
        exact = normed_and_turned(means, layer.key_weight, positions[:, sequence, :100:SPAN], layer)
        assert roundings(keys[tables[sequence]].flatten(0, 1)[:25], exact[:, 0]) <= 2.5
    assert ring[0].isnan().all()


@pytest.mark.parametrize("e4m3", [False, True])
@pytest.mark.parametrize(
    ("ranges", "budget", "heads", "kv_heads"),
    [
        ([range(70)], 16, 4, 2),
        ([range(2046, 2054), range(0), range(3, 4), range(9001, 9002)], 2048, 6, 1),
        pytest.param(
            [range(2000, 2500), range(262143, 262144)], 2048, 6, 1, marks=pytest.mark.full
        ),
    ],
)
def test_each_token_sees_its_best_spans_and_its_open_one(
    device, ranges, budget, heads, kv_heads, e4m3
):
    """The indexer's numbers are small integers, so its scores are exact, and often tie."""
    lengths = [places.stop for places in ranges]
    tokens, tables = batch(ranges, device), shuffled_tables(lengths, device)
    pages = nan_blocks(tables.numel(), 2, PAGE, kv_heads, 256, device=device)
    pages = to_e4m3(pages).view(torch.uint8) if e4m3 else pages
    cache = attention.PagedCache(pages, *torch.full((2, 1), 0.5, device=device))
    keys = nan_blocks(tables.numel(), PAGE // SPAN, SIZE, device=device)
    contexts, span_keys = [], []
    for table, length in zip(tables, lengths, strict=True):
        place = torch.arange(length, device=device)
        contexts.append(to_e4m3(torch.randn(2, length, kv_heads, 256, device=device)).half() / 2)
        attention.write(cache, *contexts[-1], table[place // PAGE] * PAGE + place % PAGE)
        span_keys.append(torch.randint(-2, 3, (length // SPAN, SIZE), device=device).half())
        closing = place[SPAN - 1 :: SPAN]
        keys[table[closing // PAGE], closing % PAGE // SPAN] = span_keys[-1]
    count = len(tokens.places)
    index_queries = torch.randint(-2, 3, (count, HEADS, SIZE), device=device).half()
    inputs = rotary.Outputs(*torch.randn(2, count, heads, 256, device=device).half())

    def attend():
        out, guards_intact = poisoned(count, heads * 256, device)
        rows = Rows(keys, tables, tokens.places)
        arguments = inputs, 0.1, cache, tables, index_queries, tokens, rows, budget
        sparse_attention.attend_into(out.view(count, heads, 256), *arguments)
        assert guards_intact()
        return out

    out = attend()
    assert same_bits(out, attend()) and not out[-2:].any()
    for row in [*range(0, count - 3, 1 + count // 80), count - 3]:
        sequence, seen = int(tokens.sequences[row]), int(tokens.places[row]) + 1
        dots = span_keys[sequence][: seen // SPAN].double() @ index_queries[row].double().T
        scores = dots.clamp(min=0).sum(1).tolist()
        best = sorted(range(len(scores)), key=lambda span: -scores[span])[: budget // SPAN]
        chosen = [SPAN * span + i for span in best for i in range(SPAN)]
        context = contexts[sequence][:, chosen + list(range(seen - seen % SPAN, seen))]
        exact = exact_attention(inputs.queries[row, None], *context, 0.1)
        exact = exact * inputs.gates[row].double().sigmoid()
        assert roundings(out[row], exact.flatten().cpu()) <= 2, row


def test_another_indexer_is_refused_with_its_sizes():
    assert sparse_attention.refusal(4, 1, 128, 4, 2048) is None
    assert "8 + 1 heads of 64" in sparse_attention.refusal(8, 1, 64, 4, 2048)
    assert "spans of 8" in sparse_attention.refusal(4, 1, 128, 8, 2048)
