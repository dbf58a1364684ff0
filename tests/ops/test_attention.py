import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from inference_patches.ops import attention
from inference_patches.ops.attention import prefill
from inference_patches.runtime import devices, workspace
from inference_patches.suites.attention.samples import RANK_OF_27B, Heads, sample
from tests.oracles.attention import causal_attention, nearest_e4m3
from tests.oracles.weights import roundings
from tests.support.tensors import ON_KERNELS, poisoned, same_bits

GPU = torch.device("cuda:0")
CACHES = pytest.mark.parametrize("e4m3", [False, True], ids=["fp16", "e4m3"])


def exact(drawn, at):
    """For one sequence of the batch."""
    context = drawn.contexts[at]
    if drawn.cache.is_e4m3:
        scales = torch.stack(drawn.cache[1:])[:, None, :, None]
        context = nearest_e4m3(context / scales) * scales
    start, stop = drawn.batch.starts[at : at + 2].tolist()
    return causal_attention(drawn.queries[start:stop], *context, drawn.scale).cpu()


def decoded(drawn, max_queries=8, **changes):
    out, intact = poisoned(*drawn.queries.flatten(1).shape, drawn.queries.device)
    out, batch = out.view_as(drawn.queries), drawn.batch._replace(**changes)
    attention.decode_into(out, drawn.queries, drawn.cache, batch, drawn.scale, max_queries)
    assert intact()
    return out


def assert_decode_is_exact(drawn, max_queries=8):
    rows = decoded(drawn, max_queries).split(drawn.batch.starts.diff().tolist())
    for at, own in enumerate(rows):
        # Within an FP16 step of each value, or of FP32's noise where a sum cancels.
        expected = exact(drawn, at)
        torch.testing.assert_close(own.cpu().double(), expected, rtol=6e-4, atol=2e-5)


@CACHES
@pytest.mark.parametrize("size", attention.HEAD_SIZES)
@pytest.mark.parametrize(("heads", "kv_heads"), [(2, 2), (9, 3), (6, 1), (14, 2), (12, 1)])
def test_decode_of_a_ragged_batch(device, e4m3, size, heads, kv_heads):
    lengths = [1, 2, 3, 4, 5, 15, 16, 17, 31, 32, 33, 63, 64, 65, 300]
    sequences = [(min(length, 1 + length % 5), length) for length in lengths]
    assert_decode_is_exact(sample(Heads(heads, kv_heads, size, 16), sequences, e4m3, device))


@CACHES
def test_decode_round_the_edges_of_large_blocks(device, e4m3):
    lengths = [784 * blocks + more for blocks in (1, 2, 3) for more in (-1, 0, 1, 2)]
    assert_decode_is_exact(sample(RANK_OF_27B, [(2, n) for n in lengths], e4m3, device))


@ON_KERNELS
@CACHES
@pytest.mark.parametrize("heads", [RANK_OF_27B, Heads(32, 8, 128, 16), Heads(8, 4, 64, 48)])
def test_decode_round_the_edges_of_the_splits(device, e4m3, heads):
    splits = 2 * devices.sm_count(device) // heads.kv
    step = 4096 // heads.size
    edges = [step * steps for steps in (1, 2, 62, 64, 263, 8 * splits - 1, 8 * splits, 9 * splits)]
    # Three queries see one token less than the edge, the edge, and one more.
    assert_decode_is_exact(sample(heads, [(3, edge + 1) for edge in edges], e4m3, device))


@given(data=st.data())
def test_decode_of_any_shape(device, data):
    kv_heads, group = data.draw(st.integers(1, 3)), data.draw(st.integers(1, 17))
    size, block = data.draw(st.sampled_from(attention.HEAD_SIZES)), data.draw(st.integers(1, 5))
    pairs = data.draw(
        st.lists(st.tuples(st.integers(1, 8), st.integers(0, 200)), min_size=1, max_size=4)
    )
    heads = Heads(kv_heads * group, kv_heads, size, 16 * block)
    sequences = [(queries, queries + before) for queries, before in pairs]
    assert_decode_is_exact(sample(heads, sequences, data.draw(st.booleans()), device))


def test_scores_far_apart_and_ever_rising(device):
    drawn = sample(Heads(4, 1, 64, 16), [(1, 20000)], False, device)
    keys, values = drawn.contexts[0]
    keys += torch.linspace(-30, 30, 20000, device=device)[:, None, None] * drawn.queries[0, 0]
    slots = (drawn.batch.tables[0, :, None] * 16 + torch.arange(16, device=device)).flatten()
    attention.write(drawn.cache, keys, values, slots)
    torch.testing.assert_close(decoded(drawn).cpu().double(), exact(drawn, 0), rtol=0, atol=5e-3)


@pytest.mark.gpu
def test_more_sequences_than_the_workspace_holds_at_once():
    attention.prepare(GPU)
    assert_decode_is_exact(
        sample(RANK_OF_27B, [(1 + n % 3, 3 + n) for n in range(100)], False, GPU)
    )


@CACHES
def test_a_query_has_the_same_bits_alone_in_a_batch_and_among_drafts(device, e4m3):
    drawn = sample(RANK_OF_27B, [(1, 50), (4, 5000), (2, 900)], e4m3, device)
    together = decoded(drawn)
    starts, lengths, tables = drawn.batch
    for row in range(1, 5):
        alone = {
            "starts": starts[:2] + row,
            "lengths": lengths[1:2] + row - 4,
            "tables": tables[1:2],
        }
        assert same_bits(decoded(drawn, 1, **alone)[row], together[row])


def test_prefills_and_padding_are_left_alone(device):
    drawn = sample(RANK_OF_27B, [(1, 20), (9, 30), (1, 40), (1, 1)], False, device)
    drawn.batch.starts[-1] -= 1
    drawn.batch.lengths[-1], drawn.batch.tables[-1] = 0, -1
    assert decoded(drawn).isfinite().all(dim=(1, 2)).tolist() == [True, *[False] * 9, True, False]


@pytest.mark.gpu
@CACHES
def test_one_graph_serves_any_length_up_to_256k(e4m3):
    attention.prepare(GPU)
    drawn = sample(RANK_OF_27B, [(1, 262144)], e4m3, GPU)
    out, graph = torch.empty_like(drawn.queries), torch.cuda.CUDAGraph()
    drawn.batch.lengths.fill_(1)
    with torch.cuda.graph(graph):
        attention.decode_into(out, drawn.queries, drawn.cache, drawn.batch, drawn.scale, 1)
    for length in (262144, 7, 100_000):
        drawn.batch.lengths.fill_(length)
        graph.replay()
        shorter = drawn._replace(contexts=[drawn.contexts[0][:, :length]])
        assert roundings(out, exact(shorter, 0)) <= 1.5


def prefilled(drawn):
    out, intact = poisoned(*drawn.queries.flatten(1).shape, drawn.queries.device)
    out, (length,) = out.view_as(drawn.queries), drawn.batch.lengths.tolist()
    attention.prefill_into(
        out, drawn.queries, drawn.cache, drawn.batch.tables[0], length, drawn.scale
    )
    assert intact()
    return out


@CACHES
@pytest.mark.parametrize("heads", [RANK_OF_27B, Heads(8, 2, 128, 16), Heads(3, 3, 64, 16)])
@pytest.mark.parametrize(
    ("tokens", "prefix"), [(9, 0), (130, 0), (33, 1023), (33, 1024), (17, 2999)]
)
def test_prefill_after_any_prefix(device, e4m3, heads, tokens, prefix):
    drawn = sample(heads, [(tokens, tokens + prefix)], e4m3, device)
    assert roundings(prefilled(drawn), exact(drawn, 0)) <= (6 if e4m3 else 2.5)


def test_prefill_in_several_windows_and_slices(device, monkeypatch):
    small = workspace.get(device)[: 1100 * 2 * 2 * 64]
    monkeypatch.setattr(workspace, "get", lambda device: small)
    monkeypatch.setattr(prefill, "MAX_ROWS", 200)
    drawn = sample(Heads(4, 2, 64, 16), [(111, 4000)], False, device)
    assert roundings(prefilled(drawn), exact(drawn, 0)) <= 2.5


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "tokens"), [(RANK_OF_27B, 4096), (Heads(24, 4, 256, 784), 40)])
def test_prefill_at_256k_stays_within_its_scratch(heads, tokens):
    attention.prepare(GPU)
    drawn = sample(heads, [(tokens, 262144)], True, GPU)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = prefilled(drawn)
    scratch = torch.cuda.max_memory_allocated() - before - out.nbytes
    print(f"{scratch / 2**20:.0f} MiB of scratch")
    assert scratch <= attention.prefill_scratch_bytes(256) < (512 << 20) - workspace.WORKSPACE_BYTES
    drawn.batch.starts[0] = tokens - 16
    assert roundings(out[-16:], exact(drawn, 0)) <= 6


@pytest.mark.parametrize("scale", [1, 0.03])
def test_every_fp16_value_rounds_as_torch_does_and_saturates(device, scale):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16)
    values, scales = every.view(-1, 1, 256).to(device), torch.tensor([float(scale)], device=device)
    blocks = torch.zeros(1, 2, 256, 1, 256, dtype=torch.uint8, device=device)
    cache = attention.PagedCache(blocks, scales, scales)
    attention.write(cache, values, values, torch.arange(256, device=device))
    quotients, codes = every.float() / scales.cpu(), blocks[0, 0].flatten().cpu()
    in_range, is_number = quotients.abs() <= 448, ~every.isnan()
    assert codes[in_range].equal(quotients[in_range].to(torch.float8_e4m3fn).view(torch.uint8))
    stored = codes.view(torch.float8_e4m3fn).double()
    assert stored[is_number].equal(nearest_e4m3(quotients[is_number]))
    assert stored[~is_number].isnan().all() and blocks[0, 1].equal(blocks[0, 0])


@CACHES
def test_a_write_skips_padding_and_takes_strided_rows(device, e4m3):
    drawn = sample(Heads(2, 2, 64, 16), [(1, 32)], e4m3, device)
    before = drawn.cache.values.clone()
    keys, values = torch.randint(-7, 8, (3, 2, 2, 64), device=device).half().unbind(1)
    cache = drawn.cache._replace(
        k_scales=torch.ones(1, device=device), v_scales=torch.ones(1, device=device)
    )
    attention.write(cache, keys, values, torch.tensor([17, -1, 2], device=device))
    for (row, block, offset), (part, new) in itertools.product(
        ((0, 1, 1), (2, 0, 2)), enumerate((keys, values))
    ):
        before[block, part, offset] = (
            new[row].to(torch.float8_e4m3fn).view(torch.uint8) if e4m3 else new[row]
        )
    assert cache.values.equal(before)
