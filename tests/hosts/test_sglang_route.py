"""Our side of SGLang's hook, with no SGLang."""

from pathlib import Path
from unittest import mock

import pytest
import torch

from inference_patches.hosts.sglang import route, target
from inference_patches.runtime import devices
from inference_patches.suites import dsv4 as suite
from tests.oracles import query_rms as oracle
from tests.support.tensors import same_bits

EPS = 1e-6


def inputs(tokens, heads, dtype, device, width=512):
    freqs_cis = torch.polar(torch.ones(100, 32), 7 * torch.randn(100, 32))
    tensors = torch.randn(tokens, heads, width).to(dtype), freqs_cis, torch.randint(100, (tokens,))
    return [tensor.to(device) for tensor in tensors]


def rollout(q, freqs_cis, positions, out=None):
    out = torch.full_like(q, torch.nan) if out is None else out
    route.around(None, q, out, EPS, freqs_cis, positions)
    return out


def trainer(q, freqs_cis, positions):
    is_emulated = q.is_cuda and q.device.type == "cpu"
    product = oracle.contracted_product if is_emulated else torch.mul
    return oracle.with_rope(oracle.norm(q, EPS), freqs_cis, positions, product)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("index", [torch.int32, torch.int64])
@pytest.mark.parametrize(("tokens", "heads"), [(1, 1), (1, 16), (301, 3)])
def test_into_a_head_padded_buffer_it_equals_the_trainer(device, dtype, index, tokens, heads):
    wide, freqs_cis, positions = inputs(tokens, heads + 2, dtype, device)
    q, padded = wide[:, 1:-1], torch.full((tokens, 64, 512), torch.nan, dtype=dtype, device=device)
    with mock.patch.object(devices, "launch", wraps=devices.launch) as launch:
        out = rollout(q, freqs_cis, positions.to(index), padded[:, 7 : 7 + heads])
    assert same_bits(out, trainer(q, freqs_cis, positions))
    assert padded.isnan().sum() == padded.numel() - out.numel()
    if q.is_cuda:
        launch.assert_called_once()
        assert launch.call_args.args[2] is q and launch.call_args.args[-1] is out


def test_other_layouts_an_fp8_output_and_the_input_as_output_stay_on_the_route(device):
    q, freqs_cis, positions = inputs(5, 4, torch.bfloat16, device)
    expected = trainer(q, freqs_cis, positions)
    by_head = q.transpose(0, 1).contiguous().transpose(0, 1)
    assert same_bits(
        rollout(by_head, freqs_cis, positions.repeat_interleave(2)[::2]).contiguous(), expected
    )
    fp8 = rollout(q, freqs_cis, positions, torch.empty_like(q, dtype=torch.float8_e4m3fn))
    assert same_bits(fp8.bfloat16(), expected.to(fp8.dtype).bfloat16())
    assert rollout(q[:0], freqs_cis, positions[:0]).shape == (0, 4, 512)
    with pytest.raises(ValueError, match="do not match"):
        rollout(q, freqs_cis, positions[:1])
    assert same_bits(rollout(q, freqs_cis, positions, out=q), expected)


@pytest.mark.parametrize(
    ("eps", "width", "pairs"), [(None, 512, 32), (EPS, 256, 32), (EPS, 512, 16)]
)
def test_rope_alone_and_other_widths_pass_through(eps, width, pairs):
    q, freqs_cis, positions = inputs(2, 2, torch.bfloat16, "cpu", width)
    stock, arguments = mock.Mock(), (q, torch.zeros_like(q), eps, freqs_cis[:, :pairs], positions)
    route.around(stock, *arguments)
    assert (
        list(map(id, stock.call_args.args)) == list(map(id, arguments)) and not arguments[1].any()
    )


@pytest.mark.gpu
def test_compiled_and_in_a_graph_and_a_position_outside_the_table_is_nan():
    q, freqs_cis, positions = inputs(4, 8, torch.bfloat16, "cuda")
    compiled = torch.compile(rollout, fullgraph=True)
    assert same_bits(compiled(q, freqs_cis, positions), trainer(q, freqs_cis, positions))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = rollout(rollout(q + 1, freqs_cis, positions), freqs_cis, positions)
    q.normal_()
    positions[2:] = torch.tensor([-1, 100])
    graph.replay()
    once = trainer(q[:2] + 1, freqs_cis, positions[:2])
    assert same_bits(out[:2], trainer(once, freqs_cis, positions[:2]))
    assert out[2:, :, -64:].isnan().all()


def test_rows_on_which_stock_sglang_differs_from_the_trainer(device):
    """Gaussian BF16 rows, one a line, on which SGLang 1.0.1's kernel differed on an H100."""
    stored = bytearray.fromhex(Path(__file__).with_name("sglang_counterexamples.hex").read_text())
    q = torch.frombuffer(stored, dtype=torch.bfloat16).view(-1, 1, 512).to(device)
    _, freqs_cis, positions = inputs(len(q), 1, torch.bfloat16, device)
    ours = rollout(q, freqs_cis, positions)
    stock = oracle.with_rope(oracle.norm(q, EPS, oracle.stock_sglang_sum), freqs_cis, positions)
    assert same_bits(ours, trainer(q, freqs_cis, positions)) and (ours != stock).any(-1).all()


@pytest.mark.gpu
def test_in_a_million_rows_ours_differs_in_none_and_stock_sglang_in_some():
    pytest.importorskip("sglang")
    rollouts = [route.fixed_tree_q_norm_rope, target.stock()]
    ours, stock = suite.rows_unlike_the_trainer(rollouts, torch.bfloat16, torch.device("cuda:0"))
    assert ours == 0 and 0 < stock < 10_000
