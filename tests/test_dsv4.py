import subprocess
import sys
from functools import partial

import pytest
import torch

from inference_patches.dsv4 import DSV4QueryRMSNorm, dsv4_query_rms_norm, fixed_tree_mean_last_dim
from inference_patches.ops import dsv4_rms
from tests.oracles import query_rms as oracle
from tests.oracles.hyper_connection import roundings
from tests.support.tensors import poisoned, same_bits

EPS = 1e-6
every_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
invariant = partial(dsv4_query_rms_norm, eps=EPS, batch_invariant=True)


def rows(shape, dtype, device):
    sizes = 10 ** (4 * torch.rand(*shape[:-1], 1) - 3)
    return (torch.randn(shape) * sizes).to(device, dtype)


def both_ways(function, x, gradient):
    x = x.detach().requires_grad_()
    out = function(x)
    return out.detach(), *torch.autograd.grad(out, x, gradient.to(out.dtype))


def test_torch_func_gives_autograds_bits_and_a_true_tangent(device):
    x, weights = rows((2, 3, 4, 512), torch.float32, device)
    _, expected = both_ways(invariant, x, weights)
    gradient = torch.func.grad(lambda x, weights: (invariant(x) * weights).sum())
    assert same_bits(gradient(x, weights), expected)
    assert same_bits(torch.func.vmap(gradient)(x, weights), expected)
    exact = torch.func.jvp(partial(oracle.exact, eps=EPS), (x.double(),), (weights.double(),))[1]
    tangent = torch.func.jvp(invariant, (x,), (weights,))[1]
    assert ((tangent - exact).abs() <= 1e-5 * exact.abs().amax(dim=-1, keepdim=True)).all()


def test_the_mean_pairs_neighbours_not_halves():
    x = torch.tensor([[2.0**24, 1, -(2.0**24), 1]])
    assert fixed_tree_mean_last_dim(x).tolist() == [[0.25]]  # halves would give 0.5


@every_dtype
@pytest.mark.parametrize("shape", [(1,), (5, 2), (3, 2, 4, 512), (0, 512)])
def test_the_mean_keeps_dtype_shape_and_autograd(device, dtype, shape):
    x = (rows(shape, dtype, device) + 300).requires_grad_()  # its sum is beyond FP16
    mean = fixed_tree_mean_last_dim(x)
    assert mean.equal((oracle.tree_sum(x.float()) / shape[-1]).to(dtype)) and mean.dtype == dtype
    assert torch.autograd.grad(mean.sum(), x)[0].equal(torch.full_like(x, 1 / shape[-1]))


@every_dtype
@pytest.mark.parametrize("width", [2**power for power in range(15)])
def test_every_width_equals_the_plain_tree_and_stays_between_its_guards(device, dtype, width):
    x, gradient = rows((2, 67, width), dtype, device)
    cases = [(None, oracle.norm(x, EPS))]
    if x.is_cuda:
        cases.append((gradient, dsv4_rms.reference_backward(x, gradient, EPS)))
    for given, values in cases:
        out, guards_intact = poisoned(67, width, device, dtype)
        dsv4_rms.norm_into(out, x.clone(), given, EPS)
        assert out.view(torch.int16).equal(values.view(torch.int16)) and guards_intact()


@every_dtype
def test_extreme_rows_equal_the_plain_tree(device, dtype):
    limits = torch.finfo(dtype)
    sizes = torch.tensor(
        [0, limits.tiny / 4, limits.tiny, 1e-21, limits.max / 8, torch.inf, torch.nan]
    )
    x = (torch.randn(7, 512) * sizes[:, None]).to(device, dtype)
    for eps in (EPS, 0.0):
        ours = dsv4_query_rms_norm(x, eps, batch_invariant=True)
        torch.testing.assert_close(ours, oracle.norm(x, eps), rtol=0, atol=0, equal_nan=True)


@every_dtype
@pytest.mark.parametrize("shape", [(3, 1, 4, 512), (3, 2, 4, 512), (1031, 512), (512,), (37, 32)])
def test_a_row_has_the_same_bits_alone_and_in_any_batch(device, dtype, shape):
    x, gradient = rows((2, *shape), dtype, device)
    batch = [result.view(-1, shape[-1]) for result in both_ways(invariant, x, gradient)]
    for at in {0, len(batch[0]) // 2, len(batch[0]) - 1}:
        alone = both_ways(invariant, *(t.view(-1, shape[-1])[at] for t in (x, gradient)))
        assert all(same_bits(one, many[at]) for one, many in zip(alone, batch, strict=True))
    if x.ndim == 4:
        assert same_bits(invariant(x[:, :1]), invariant(x)[:, :1])


@every_dtype
@pytest.mark.parametrize("width", [16, 512, 2048])
def test_output_and_gradient_agree_with_fp64_autograd(device, dtype, width):
    x, gradient = rows((256, width), dtype, device), torch.randn(256, width).to(device, dtype)
    exact = both_ways(partial(oracle.exact, eps=EPS), x.cpu().double(), gradient.cpu())
    for ours, expected in zip(both_ways(invariant, x, gradient), exact, strict=True):
        assert ours.dtype == dtype and roundings(ours, expected) <= (
            6 if dtype == torch.float32 else 1.05
        )


def test_a_second_derivative_agrees_with_fp64(device):
    x, weights = torch.randn(2, 4, 512, device=device)

    def second(function, x):
        (first,) = torch.autograd.grad(
            (function(x.requires_grad_()) * weights).sum(), x, create_graph=True
        )
        return torch.autograd.grad(first.square().sum(), x)[0]

    expected = second(partial(oracle.exact, eps=EPS), x.double()).float()
    torch.testing.assert_close(second(invariant, x.clone()), expected, rtol=1e-4, atol=1e-5)


@every_dtype
@pytest.mark.parametrize("width", [512, 48])
def test_with_the_mode_off_it_is_the_native_formula(device, dtype, width):
    x, gradient = rows((2, 3, 2, 4, width), dtype, device)
    ours = both_ways(partial(dsv4_query_rms_norm, eps=EPS, batch_invariant=False), x, gradient)
    assert all(map(same_bits, ours, both_ways(partial(oracle.native, eps=EPS), x, gradient)))


VIEWS = {
    "whole": lambda t: t[..., :512].contiguous(),
    "sliced": lambda t: t[..., :512],
    "unaligned": lambda t: t.flatten()[1 : 1 + 9 * 512].view(3, 3, 512),
    "transposed": lambda t: t[..., :512].transpose(0, 1),
    "every other": lambda t: t[..., ::2],
    "expanded": lambda t: t[:1, :1, :512].expand(3, 3, 512),
}


@pytest.mark.parametrize("of_x", VIEWS)
@pytest.mark.parametrize("of_gradient", ["whole", "every other", "expanded"])
def test_views_give_the_bits_of_their_copies_and_stay_as_they_were(device, of_x, of_gradient):
    stored = rows((2, 3, 3, 1024), torch.bfloat16, device)
    before, x, gradient = stored.clone(), VIEWS[of_x](stored[0]), VIEWS[of_gradient](stored[1])
    copies = both_ways(invariant, x.contiguous().clone(), gradient.contiguous().clone())
    assert all(map(same_bits, both_ways(invariant, x, gradient), copies)) and stored.equal(before)


@pytest.mark.parametrize("shape", [(0, 512), (3, 0, 4, 512)])
def test_an_empty_batch(device, shape):
    x = torch.empty(shape, dtype=torch.bfloat16, device=device)
    assert [(t.shape, t.dtype) for t in both_ways(invariant, x, x)] == [(shape, x.dtype)] * 2


@pytest.mark.parametrize("function", [invariant, fixed_tree_mean_last_dim])
@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.ones(2, 384), "a power of two, not 384"),
        (torch.ones(2, 0), "a power of two, not 0"),
        (torch.ones(()), "is a scalar"),
        (torch.ones(2, 4, dtype=torch.int32), "floating-point.*not torch.int32"),
        (torch.ones(2, 4, dtype=torch.complex64), "floating-point"),
    ],
)
def test_bad_input_gets_a_clear_error(function, x, message):
    with pytest.raises(RuntimeError, match=message):
        function(x)


@pytest.mark.filterwarnings("ignore")  # megatron-core's, on what is not installed
def test_the_module_follows_megatrons_config():
    transformer = pytest.importorskip("megatron.core.transformer")
    sizes = {
        "num_layers": 1,
        "hidden_size": 64,
        "num_attention_heads": 4,
        "layernorm_epsilon": 1e-3,
    }
    flash = transformer.enums.AttnBackend.flash
    config = transformer.TransformerConfig(
        **sizes, batch_invariant_mode=True, attention_backend=flash
    )
    module, x = DSV4QueryRMSNorm(config), torch.randn(64, 4, 512)
    assert same_bits(module(x), oracle.norm(x, 1e-3)) and not module.state_dict()
    default = DSV4QueryRMSNorm(transformer.TransformerConfig(**sizes), eps=EPS)
    assert same_bits(default(x), oracle.native(x, EPS)) and not default(x).equal(
        oracle.norm(x, EPS)
    )
    with pytest.raises(TypeError, match="has no batch_invariant_mode"):
        DSV4QueryRMSNorm(object())


def test_it_needs_torch_alone():
    blocked = ["vllm", "sglang", "megatron", "transformers", "tabulate", "platformdirs", "pynvml"]
    blocked.append("inference_patches_native")
    script = (
        f"import sys, torch; sys.modules.update(dict.fromkeys({blocked}));"
        "from inference_patches.dsv4 import *;"
        "print(dsv4_query_rms_norm(torch.full((8,), 2.0), 0, batch_invariant=True).sum().item())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "8.0\n"


@pytest.mark.full
def test_compiled_it_keeps_its_bits_at_any_batch_size(device):
    compiled = torch.compile(invariant, fullgraph=True, dynamic=True)
    for count in (64, 3):
        x, gradient = rows((2, count, 512), torch.float32, device)
        assert all(
            map(same_bits, both_ways(compiled, x, gradient), both_ways(invariant, x, gradient))
        )
    checks = torch.library.opcheck(dsv4_rms.norm, (x.requires_grad_(), EPS))
    assert set(checks.values()) == {"SUCCESS"}


@pytest.mark.gpu
def test_in_a_cuda_graph_and_with_no_temporary():
    x, gradient = rows((2, 4096, 512), torch.bfloat16, "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = both_ways(invariant, x, gradient)
    x.normal_()
    graph.replay()
    assert all(map(same_bits, results, both_ways(invariant, x, gradient)))

    for view in (x, x.view(64, 64, 512).transpose(0, 1)):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        both_ways(invariant, view, gradient.view(view.shape))
        assert torch.cuda.max_memory_allocated() - before == 2 * x.nbytes  # the two results
