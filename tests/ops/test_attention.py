import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from inference_patches import envs
from inference_patches.ops import act_and_mul, attention
from inference_patches.ops.attention import CAUSAL, prefill
from inference_patches.runtime import devices, workspace
from inference_patches.suites.attention.samples import RANK_OF_27B, Heads, sample
from tests.oracles.attention import exact_attention, nearest_e4m3
from tests.oracles.weights import roundings
from tests.support.tensors import ON_GPUS, ON_KERNELS, poisoned, same_bits, slow_to_emulate

PREFILL_LIMIT = 2.5  # it rounds the weights too
CACHES = pytest.mark.parametrize("e4m3", [False, True], ids=["fp16", "e4m3"])
KERNELS = pytest.mark.parametrize("queries", [1, 8], ids=["FP32 cores", "tensor cores"])
MASKS = st.builds(attention.Mask, st.integers(0, 150) | st.just(0), st.booleans())


def exact(drawn, at, mask=CAUSAL):
    """For one sequence of the batch."""
    context = drawn.contexts[at]
    if drawn.cache.is_e4m3:
        scales = torch.stack(drawn.cache[1:])[:, None, :, None]
        context = nearest_e4m3(context / scales) * scales
    start, stop = drawn.batch.starts[at : at + 2].tolist()
    return exact_attention(drawn.queries[start:stop], *context, drawn.scale, *mask).cpu()


def decoded(drawn, max_queries=8, mask=CAUSAL, **changes):
    out, intact = poisoned(*drawn.queries.flatten(1).shape, drawn.queries.device)
    out, batch = out.view_as(drawn.queries), drawn.batch._replace(**changes)
    arguments = drawn.cache, batch, drawn.scale, max_queries
    attention.decode_into(out, drawn.queries, *arguments, mask=mask)
    assert intact()
    return out


def assert_is_exact(rows, expected):
    """Within an FP16 step of each value, or of FP32's noise where a sum cancels."""
    torch.testing.assert_close(rows.cpu().double(), expected, rtol=6e-4, atol=2e-5)


def assert_decode_is_exact(drawn, mask=CAUSAL):
    counts = drawn.batch.starts.diff().tolist()
    for at, own in enumerate(decoded(drawn, max(counts), mask).split(counts)):
        assert_is_exact(own, exact(drawn, at, mask))


def free_pages_before(drawn, window):
    """As vLLM does with those that the window has left."""
    starts, lengths, tables = drawn.batch
    for first, table in zip((lengths - starts.diff() - window + 1).tolist(), tables, strict=True):
        freed = table[: max(0, first) // drawn.cache.block_size]
        drawn.cache.values[freed] = 0x7F if drawn.cache.is_e4m3 else torch.nan


@CACHES
@pytest.mark.parametrize("size", attention.HEAD_SIZES)
@pytest.mark.parametrize(("heads", "kv_heads"), [(2, 2), (9, 3), (6, 1), (14, 2), (12, 1)])
@pytest.mark.parametrize("most", [1, 16])
@slow_to_emulate(lambda heads, most: heads > 9 or (most > 1 and heads != 6))
def test_decode_of_a_ragged_batch(device, e4m3, size, heads, kv_heads, most):
    lengths = [1, 2, 3, 4, 5, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 300]
    sequences = [(min(length, 1 + length % most), length) for length in lengths]
    assert_decode_is_exact(sample(Heads(heads, kv_heads, size, 16), sequences, e4m3, device))


@CACHES
@KERNELS
@slow_to_emulate(lambda e4m3, queries: e4m3 or queries > 1)
def test_decode_round_the_edges_of_large_blocks(device, e4m3, queries):
    lengths = [784 * blocks + more for blocks in (1, 2, 3) for more in (-1, 0, 1, 2)]
    assert_decode_is_exact(sample(RANK_OF_27B, [(queries, n) for n in lengths], e4m3, device))


@ON_GPUS
@CACHES
@pytest.mark.parametrize("heads", [RANK_OF_27B, Heads(32, 8, 128, 16), Heads(8, 4, 64, 48)])
def test_decode_round_the_edges_of_the_splits(device, e4m3, heads):
    splits = 2 * devices.sm_count(device) // heads.kv
    step = 4096 // heads.size
    edges = [step * steps for steps in (1, 2, 62, 64, 263, 8 * splits - 1, 8 * splits, 9 * splits)]
    lengths = [edge + more for edge in edges for more in (-1, 0, 1)]
    assert_decode_is_exact(sample(heads, [(1, length) for length in lengths], e4m3, device))
    # Three queries see one token less than the edge, the edge, and one more.
    for edge in (heads.size // 2 * steps for steps in (1, 2, splits // 2, splits, 2 * splits)):
        assert_decode_is_exact(sample(heads, [(3, edge + 1)], e4m3, device))


@CACHES
@pytest.mark.parametrize("is_causal", [True, False])
@pytest.mark.parametrize("window", [0, 1, 5, 16, 17, 128, 129, 2048])
@slow_to_emulate(lambda e4m3, window: e4m3 or window not in (0, 17, 129))
def test_decode_round_the_edges_of_a_window(device, e4m3, is_causal, window):
    lengths = [8, *(window + more for more in (8, 9, 22, 23, 24, 71, 72, 135, 700))]
    drawn = sample(Heads(8, 2, 128, 16), [(8, n) for n in lengths] + [(1, 99)], e4m3, device)
    if window:
        free_pages_before(drawn, window)
    assert_decode_is_exact(drawn, attention.Mask(window, is_causal))


@given(data=st.data())
@slow_to_emulate()
def test_decode_of_any_shape(device, data):
    kv_heads, group = data.draw(st.integers(1, 3)), data.draw(st.integers(1, 17))
    size, block = data.draw(st.sampled_from(attention.HEAD_SIZES)), data.draw(st.integers(1, 5))
    pairs = data.draw(
        st.lists(st.tuples(st.integers(1, 16), st.integers(0, 300)), min_size=1, max_size=4)
    )
    heads = Heads(kv_heads * group, kv_heads, size, 16 * block)
    sequences = [(queries, queries + before) for queries, before in pairs]
    drawn = sample(heads, sequences, data.draw(st.booleans()), device)
    assert_decode_is_exact(drawn, data.draw(MASKS))


@KERNELS
def test_scores_far_apart_and_ever_rising(device, queries):
    drawn = sample(Heads(4, 1, 64, 16), [(queries, 20000)], False, device)
    keys, values = drawn.contexts[0]
    keys += torch.linspace(-30, 30, 20000, device=device)[:, None, None] * drawn.queries[0, 0]
    slots = (drawn.batch.tables[0, :, None] * 16 + torch.arange(16, device=device)).flatten()
    attention.write(drawn.cache, keys, values, slots)
    for out in (decoded(drawn, queries), prefilled(drawn)):
        torch.testing.assert_close(out.cpu().double(), exact(drawn, 0), rtol=0, atol=5e-3)


@ON_KERNELS
@KERNELS
@pytest.mark.parametrize("is_invariant", ["0", "1"])
@slow_to_emulate(lambda queries, is_invariant: queries > 1 or is_invariant == "1")
def test_more_than_the_workspace_holds_at_once(device, queries, is_invariant, monkeypatch):
    small = workspace.get(device)[: 2 << 20]
    monkeypatch.setattr(workspace, "get", lambda device: small)
    monkeypatch.setenv(envs.BATCH_INVARIANT.name, is_invariant)
    sequences = [(1 + n % queries, 8 + 7 * n) for n in range(100)]
    assert_decode_is_exact(sample(RANK_OF_27B, sequences, False, device))


@ON_KERNELS
@pytest.mark.parametrize("is_invariant", ["0", "1"])
@slow_to_emulate()
def test_a_longer_prompt_than_the_workspace_holds_at_once(device, is_invariant, monkeypatch):
    small = workspace.get(device)[: 2 << 20]
    monkeypatch.setattr(workspace, "get", lambda device: small)
    monkeypatch.setenv(envs.BATCH_INVARIANT.name, is_invariant)
    drawn, mask = sample(RANK_OF_27B, [(700, 900)], False, device), attention.Mask(300, False)
    assert_is_exact(prefilled(drawn, mask), exact(drawn, 0, mask))


@CACHES
@pytest.mark.parametrize(("length", "window"), [(130, 0), (5124, 0), (20482, 0), (900, 250)])
@slow_to_emulate(lambda length: length > 900)
def test_an_invariant_query_has_the_same_bits_alone_among_drafts_and_in_prefill(
    device, e4m3, length, window, monkeypatch
):
    monkeypatch.setenv(envs.BATCH_INVARIANT.name, "1")
    drawn = sample(RANK_OF_27B, [(1, 50), (12, length), (2, 900)], e4m3, device)
    mask, (starts, lengths, tables) = attention.Mask(window), drawn.batch
    together = decoded(drawn, 16, mask)
    chunk = drawn._replace(queries=drawn.queries[:13], batch=(starts, lengths[1:2], tables[1:2]))
    assert same_bits(prefilled(chunk, mask)[1:], together[1:13])
    for row in range(1, 13):
        alone = {
            "starts": starts[:2] + row,
            "lengths": lengths[1:2] + row - 12,
            "tables": tables[1:2],
        }
        assert same_bits(decoded(drawn, 1, mask, **alone)[row], together[row])


@KERNELS
def test_prefills_and_padding_are_left_alone(device, queries):
    drawn = sample(RANK_OF_27B, [(1, 20), (9, 30), (1, 40), (1, 1)], False, device)
    drawn.batch.starts[-1] -= 1
    drawn.batch.lengths[-1], drawn.batch.tables[-1] = 0, -1
    written = decoded(drawn, queries).isfinite().all(dim=(1, 2))
    assert written.tolist() == [True, *[False] * 9, True, False]


@KERNELS
def test_a_graphs_empty_sequence_gets_zeros(device, queries):
    drawn = sample(RANK_OF_27B, [(queries, 20)] * 3, False, device)
    drawn.batch.lengths[1:] = torch.tensor([0, queries - 1])
    out = decoded(drawn, queries)
    assert_is_exact(out[:queries], exact(drawn, 0))
    assert not out[queries : 2 * queries + 1].any() and out.isfinite().all()


@ON_GPUS
@CACHES
@KERNELS
def test_one_graph_serves_any_length_up_to_256k(device, e4m3, queries):
    drawn = sample(RANK_OF_27B, [(queries, 262144)], e4m3, device)
    out, graph = torch.empty_like(drawn.queries), torch.cuda.CUDAGraph()
    drawn.batch.lengths.fill_(1)
    with torch.cuda.graph(graph):
        attention.decode_into(out, drawn.queries, drawn.cache, drawn.batch, drawn.scale, queries)
    for length in (262144, 9, 100_000):
        drawn.batch.lengths.fill_(length)
        graph.replay()
        shorter = drawn._replace(contexts=[drawn.contexts[0][:, :length]])
        assert roundings(out, exact(shorter, 0)) <= 1.5


def prefilled(drawn, mask=CAUSAL, gates=None):
    out, intact = poisoned(*drawn.queries.flatten(1).shape, drawn.queries.device)
    out, (_, (length,), (table,)) = out.view_as(drawn.queries), drawn.batch
    workspace.get(out.device).fill_(torch.nan)
    context = drawn.cache, table, int(length)
    attention.prefill_into(out, drawn.queries, *context, drawn.scale, gates, mask)
    assert intact()
    return out


@pytest.fixture(params=["products", "pages"])
def route(request, monkeypatch):
    rows = 0 if request.param == "products" else 1 << 30
    monkeypatch.setattr(prefill, "MIN_ROWS", dict.fromkeys(prefill.MIN_ROWS, rows))


@CACHES
@pytest.mark.parametrize("heads", [RANK_OF_27B, Heads(8, 2, 128, 16), Heads(3, 3, 64, 16)])
@pytest.mark.parametrize(
    ("tokens", "prefix"), [(9, 0), (130, 0), (33, 1023), (33, 1024), (17, 2999), (20, 8180)]
)
@slow_to_emulate(
    lambda route, heads, prefix: prefix > 3000 or (route == "pages" and heads.size > 64)
)
def test_prefill_after_any_prefix(device, route, e4m3, heads, tokens, prefix):
    drawn = sample(heads, [(tokens, tokens + prefix)], e4m3, device)
    assert roundings(prefilled(drawn), exact(drawn, 0)) <= PREFILL_LIMIT


@CACHES
@pytest.mark.parametrize("route", ["products"], indirect=True)
@pytest.mark.parametrize("length", [333, 384, 385, 4000])
@slow_to_emulate(lambda length: length > 385)
def test_prefill_in_several_windows_and_slices(device, route, e4m3, length, monkeypatch):
    small = workspace.get(device)[:200_000]
    monkeypatch.setattr(workspace, "get", lambda device: small)
    monkeypatch.setattr(prefill, "MAX_ROWS", 500)
    drawn = sample(Heads(4, 2, 64, 16), [(333, length)], e4m3, device)
    assert roundings(prefilled(drawn), exact(drawn, 0)) <= PREFILL_LIMIT


@CACHES
@pytest.mark.parametrize("mask", [(1, True), (100, True), (100, False), (0, False), (700, True)])
@slow_to_emulate(lambda e4m3, mask: e4m3 or mask != (100, False))
def test_prefill_with_a_window_or_in_a_block(device, e4m3, mask):
    drawn, mask = sample(Heads(8, 2, 128, 16), [(400, 701)], e4m3, device), attention.Mask(*mask)
    if mask.window:
        free_pages_before(drawn, mask.window)
    assert_is_exact(prefilled(drawn, mask), exact(drawn, 0, mask))


@ON_KERNELS
def test_prefills_gates_have_the_bits_of_a_product_behind_it(device, route):
    drawn = sample(RANK_OF_27B, [(40, 300)], False, device)
    gates, plain = torch.randn_like(drawn.queries), prefilled(drawn).flatten(1)
    act_and_mul.product_into(plain, plain, gates.flatten(1), silu=False)
    assert same_bits(prefilled(drawn, gates=gates).flatten(1), plain)


@pytest.mark.parametrize("part", ["query", "key", "value"])
def test_an_overflow_is_not_lost(device, route, part):
    drawn = sample(Heads(2, 1, 64, 16), [(8, 200)], False, device)
    if part == "query":
        drawn.queries[:] = torch.inf
    else:
        drawn.cache.values[drawn.batch.tables[0, 3], int(part == "value"), 5] = torch.inf
    assert not prefilled(drawn).isfinite().any()


@ON_GPUS
@pytest.mark.parametrize(("heads", "tokens"), [(RANK_OF_27B, 4096), (Heads(24, 4, 256, 784), 40)])
def test_prefill_at_256k_stays_within_the_workspace(device, heads, tokens):
    drawn = sample(heads, [(tokens, 262144)], True, device)
    prefilled(drawn)  # cuBLAS makes its own workspace once
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = prefilled(drawn)
    assert torch.cuda.max_memory_allocated() - before - out.nbytes < 2 << 20
    drawn.batch.starts[0] = tokens - 16
    assert roundings(out[-16:], exact(drawn, 0)) <= PREFILL_LIMIT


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
