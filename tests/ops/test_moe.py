import itertools

import pytest
import torch

from inference_patches.ops import moe
from tests.oracles.weights import rounding_variance
from tests.support.experts import random_experts
from tests.support.tensors import activations, poisoned, same_bits, slow_to_emulate

ENOUGH_TOKENS = 64


@pytest.fixture(autouse=True)
def prepared(device):
    moe.prepare(device)


def random_logits(tokens, count, device):
    return (3 * torch.randn(tokens, count + 1, device=device)).half()


@pytest.mark.parametrize("renormalize", [True, False])
@pytest.mark.parametrize(("count", "choices"), [(512, 10), (33, 32), (3, 3), (8, 1)])
def test_the_router_picks_the_largest_and_of_equals_the_first(device, count, choices, renormalize):
    logits = random_logits(37, count, device)
    logits[:9] = logits[:9].round() + 0.5
    logits[9] = -logits[9].abs() - 1
    logits[10] = 1
    logits[11] = -(torch.arange(count + 1) % 32)  # a few lanes hold all the best
    routing = moe.route(logits, choices, renormalize)
    for row, chosen, weights, opening in zip(logits.cpu().double(), *routing, strict=True):
        values = row.tolist()
        best = sorted(range(count), key=lambda expert: -values[expert])[:choices]
        exact = row[best].exp() / (row[best] if renormalize else row[:-1]).exp().sum()
        assert chosen.tolist() == best
        torch.testing.assert_close(weights.cpu().double(), exact, rtol=1e-5, atol=1e-12)
        torch.testing.assert_close(opening.cpu(), row[-1:].sigmoid().half())


def test_a_row_of_nan_that_pads_a_graph_still_names_real_experts(device):
    chosen = moe.route(random_logits(2, 40, device) * torch.nan, 10, True).chosen
    assert chosen.min() >= 0 and chosen.max() < 40


@pytest.mark.parametrize("tokens", [1, 5, 64, 65, 150])
@pytest.mark.parametrize(
    ("format", "count", "choices", "hidden", "width"),
    [
        ("nvfp4", 12, 10, 2560, 160),
        ("nvfp4", 512, 10, 48, 16),
        ("nvfp4", 4, 4, 256, 640),
        *((format, 5, 2, 384, 128) for format in ("fp16", "fp8", "fp8_block")),
        ("int4 g128", 5, 2, 384, 128),
        ("int4 g32 zeros act-order", 5, 2, 128, 64),
        ("int8 g32 zeros", 5, 2, 128, 48),
    ],
)
@slow_to_emulate(lambda hidden, tokens: hidden == 2560 or tokens not in (5, 65))
def test_agrees_with_fp64(device, format, count, choices, hidden, width, tokens):
    """Each error is counted in units of what the roundings on its own way should give.

    The result's own rounding is no such unit. Scales span 2^17, so a few terms make up a small
    expert's output, and those few may happen to round well, or cancel.
    """
    experts, gate_up, down = random_experts(format, count, hidden, width, device)
    calls = -(-ENOUGH_TOKENS // tokens)
    x = activations(calls * tokens, hidden, device)
    routing = moe.route(random_logits(len(x), count, device), choices, True)
    (out, guards_intact), (again, _) = (poisoned(len(x), hidden, device) for _ in range(2))
    for target, start in itertools.product((out, again), range(0, len(x), tokens)):
        own = slice(start, start + tokens)
        moe.mix_into(target[own], x[own], experts, moe.Routing(*(part[own] for part in routing)))

    exact, variance = torch.zeros(2, len(x), hidden, dtype=torch.float64, device=device)
    for expert in range(count):
        gate, up = (x.double() @ gate_up[expert].T).chunk(2, dim=1)
        weights = (routing.weights * (routing.chosen == expert)).sum(1, keepdim=True).double()
        silu, slope = gate * gate.sigmoid(), gate.sigmoid() * (1 + gate * (-gate).sigmoid())
        inner = (slope * up) ** 2 * rounding_variance(gate) + silu**2 * rounding_variance(up)
        output = (silu * up) @ down[expert].T
        own = (inner + rounding_variance(silu * up)) @ down[expert].T ** 2
        if x.is_cuda and moe.is_grouped(x[:tokens], experts):
            own += rounding_variance(output)
        exact += weights * output
        variance += weights**2 * own
    errors = (out - exact) / (variance + rounding_variance(exact)).sqrt()
    assert errors.square().mean().sqrt() <= 1.15  # 1, and room for a sample of this size
    assert guards_intact() and same_bits(out, again)


def test_what_is_outside_the_contract_is_named(device):
    experts, *_ = random_experts("nvfp4", 4, 64, 16, device)
    x = activations(2, 64, device)
    assert moe.refusal(x, experts, 2) is None
    assert "picks 5 of 4" in moe.refusal(x, experts, 5)
    assert "not float16" in moe.refusal(x.float(), experts, 2)
    assert "same experts" in moe.refusal(
        x, experts._replace(down=experts.down.row_range(0, 128)), 2
    )
    assert "40 wide" in moe.size_refusal(512, 10, 2560, 40)
