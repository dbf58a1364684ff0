import pytest
import torch

from inference_patches.formats.packed import pack_fp16
from inference_patches.formats.quantize import pack
from inference_patches.ops import linear, moe, moe_block
from tests.oracles.weights import dense, random_stored, rounding_variance
from tests.support.experts import random_experts
from tests.support.tensors import ON_GPUS, ON_KERNELS, activations, same_bits, slow_to_emulate

ENOUGH_TOKENS = 64  # the rounding of a gate is one draw, which all of its token's values share
# The formats of the routed and the shared experts, their number, choices, and three widths.
BLOCKS = [
    ("nvfp4", "fp16", 12, 10, 2560, 160, 160),
    ("nvfp4", "nvfp4", 512, 10, 48, 16, 272),
    ("fp8", "fp8", 33, 32, 256, 32, 24),
    ("fp8_block", "fp8_block", 5, 2, 384, 128, 256),
    ("fp16", "fp8", 3, 3, 128, 48, 8),
    ("int4 g32 zeros", "int8 g64", 5, 2, 128, 32, 24),
    ("int8 g64", "int4 g32 zeros", 5, 2, 128, 64, 64),
    ("int4 g64", "int4 g64", 3, 2, 128, 64, 64),
    ("int4 g32 act-order", "int4 g32 act-order", 3, 2, 64, 64, 64),
]


@pytest.fixture(autouse=True)
def prepared(device):
    moe_block.prepare(device)


def random_block(sizes, device, renormalizes=True):
    """With the shared expert's down weight in FP64."""
    format, shared_format, count, choices, hidden, width, shared_width = sizes
    router = pack_fp16((3 * torch.randn(count + 1, hidden) / hidden**0.5).to(device, torch.half))
    experts, *_ = random_experts(format, count, hidden, width, device)
    gate_up = random_stored(shared_format, 2 * shared_width, hidden, device)
    down = random_stored(shared_format, hidden, shared_width, device)
    block = moe_block.Block(router, experts, pack(gate_up), pack(down), choices, renormalizes)
    return block, dense(down).to(device)


@pytest.mark.parametrize("tokens", [1, 5, 65])
@pytest.mark.parametrize("sizes", BLOCKS, ids=str)
@slow_to_emulate(lambda sizes, tokens: sizes in BLOCKS[:3] or tokens == 1)
def test_the_shared_expert_and_the_sum_agree_with_fp64(device, sizes, tokens):
    """From the results of the linears and the routed experts, which have tests of their own."""
    block, down = random_block(sizes, device)
    errors = []
    for _ in range(-(-ENOUGH_TOKENS // tokens)):
        x = activations(tokens, len(down), device)
        logits, routed = linear.linear(x, block.router), torch.empty_like(x)
        moe.mix_into(routed, x, block.experts, moe.route(logits, block.choices, True))
        gate, up = linear.linear(x, block.shared_gate_up).double().chunk(2, dim=1)
        inner, opening = gate * gate.sigmoid() * up, logits[:, -1:].double().sigmoid()
        shared = inner @ down.T
        exact = routed + opening * shared
        variance = opening**2 * (rounding_variance(inner) @ down.T**2 + rounding_variance(shared))
        variance += shared**2 * rounding_variance(opening) + rounding_variance(opening * shared)
        error = moe_block.run(x, block, fused=True) - exact
        errors.append(error / (variance + rounding_variance(exact)).sqrt())
    assert torch.cat(errors).square().mean().sqrt() <= 1.15  # 1, and room for a sample


@ON_KERNELS
@pytest.mark.parametrize("tokens", [1, 4, 17, 64, 65])
@pytest.mark.parametrize("sizes", BLOCKS, ids=str)
@slow_to_emulate(lambda sizes, tokens: sizes in BLOCKS[:3] and tokens > 4)
def test_the_fusion_changes_no_bit(device, sizes, tokens):
    block, down = random_block(sizes, device, renormalizes=tokens != 4)
    x = activations(tokens, len(down), device)
    assert same_bits(moe_block.run(x, block, fused=True), moe_block.run(x, block, fused=False))


def test_a_row_of_nan_that_pads_a_graph_touches_no_other(device):
    block, _ = random_block(BLOCKS[1], device)
    x = activations(4, 48, device)
    clean = moe_block.run(x, block, fused=True)
    x[3] = torch.nan
    assert same_bits(moe_block.run(x, block, fused=True)[:3], clean[:3])


@ON_GPUS
@pytest.mark.parametrize("tokens", [1, 100])
def test_a_graph_follows_new_choices(device, tokens):
    block, _ = random_block(BLOCKS[1], device)
    x = activations(tokens, 48, device)
    moe_block.run(x, block, fused=True)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = moe_block.run(x, block, fused=True)
    x.normal_()
    graph.replay()
    assert same_bits(out, moe_block.run(x, block, fused=True))
