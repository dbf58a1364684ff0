import pytest
import torch

from inference_patches.ops import hc
from inference_patches.ops.hc import contract
from tests.oracles import hyper_connection as oracle
from tests.support.hyper_connection import random_inputs, random_weights
from tests.support.tensors import ON_KERNELS, poisoned, same_bits, sized, slow_to_emulate

DTYPES = [torch.float16, torch.bfloat16]
SIZES = [(2560, 320), (8, 8), (264, 72), (8192, 16)]  # hidden and low rank
BATCHES = [slice(*ends) for ends in ((0, 1), (7, 8), (15, 16), (2, 5), (3, 7), (1, 10), (5, 11))]
DRAWS = 10


def mix_between_guards(weights, inputs):
    outputs, guards = [], []
    for like in hc.allocate(weights, inputs):
        if like is not None and like is not inputs.state:
            like, intact = poisoned(*like.shape, like.device, like.dtype)
            guards.append(intact)
        outputs.append(like)
    out = hc.Stages(*outputs)
    hc.mix_into(out, weights, inputs)
    assert all(intact() for intact in guards)
    return out


def exact(tensor):
    return tensor.cpu().double()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("hidden", "lowrank"), SIZES)
@slow_to_emulate(lambda dtype, hidden: hidden > 264 and dtype == torch.bfloat16)
def test_two_modules_and_a_mixer_agree_with_transformers(device, dtype, hidden, lowrank):
    state, *_ = random_inputs(16, hidden, dtype, device)
    inputs, exact_state = hc.Inputs(state), exact(state)
    for options in ({}, {"shared_norm": True}, {"injects": False}):
        weights = random_weights(hidden, lowrank, dtype, device, **options)
        out = mix_between_guards(weights, inputs)
        if inputs.block_output is not None:
            assert oracle.roundings(out.state, exact_state) <= 1.05
        # From the rounded state, so that each module answers for its own roundings alone.
        results = oracle.module(*weights)(exact(out.state))
        assert oracle.roundings(out.mixed, results[0] if weights.injects else results) <= 3
        if weights.injects:
            gains = 2 * (exact(out.injection) / 4).sigmoid()
            assert (gains - results[2]).abs().max() <= 2 * torch.finfo(dtype).eps
            block_output = random_inputs(16, hidden, dtype, device).block_output
            inputs = hc.Inputs(out.state, block_output, out.injection)
            exact_state = oracle.combine(exact(out.state), exact(block_output), gains)


@ON_KERNELS
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("injected", [True, False])
def test_combining_apart_changes_no_bit(device, dtype, injected):
    weights = random_weights(264, 72, dtype, device)
    inputs = hc.Inputs(*random_inputs(3, 264, dtype, device)[: 2 + injected])
    combined = hc.combine(inputs)
    assert all(map(same_bits, hc.mix(weights, inputs), hc.mix(weights, hc.Inputs(combined))))
    if not injected:
        assert same_bits(combined, inputs.state + inputs.block_output.repeat(1, 4))


@ON_KERNELS
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("hidden", "lowrank"), [*SIZES, (3072, 160), (2056, 120)])
@pytest.mark.parametrize("given", [1, 2, 3])
@slow_to_emulate(lambda hidden, lowrank, given: hidden > 264 and (given, lowrank) != (3, 320))
def test_a_token_has_the_same_bits_alone_and_in_any_batch(device, dtype, hidden, lowrank, given):
    weights = random_weights(hidden, lowrank, dtype, device, shared_norm=given == 2)
    for _ in range(sized(device, DRAWS, 1)):
        inputs = random_inputs(16, hidden, dtype, device)[:given]
        whole = hc.mix(weights, hc.Inputs(*inputs))
        for rows in BATCHES:
            part = mix_between_guards(weights, hc.Inputs(*(tensor[rows] for tensor in inputs)))
            assert all(
                same_bits(some, every[rows]) for some, every in zip(part, whole, strict=True)
            )


@ON_KERNELS
def test_views_give_the_bits_of_their_copies(device):
    weights, inputs = (
        random_weights(64, 16, torch.half, device),
        random_inputs(3, 64, torch.half, device),
    )
    views = [torch.nn.functional.pad(tensor, (1, 2))[:, 1:-2] for tensor in inputs]
    assert all(map(same_bits, hc.mix(weights, hc.Inputs(*views)), hc.mix(weights, inputs)))


def test_a_padded_row_of_nan_touches_no_other(device):
    weights, inputs = (
        random_weights(64, 16, torch.half, device),
        random_inputs(4, 64, torch.half, device),
    )
    clean = hc.mix(weights, inputs)
    for tensor in inputs:
        tensor[3] = torch.nan
    assert all(same_bits(a[:3], b[:3]) for a, b in zip(hc.mix(weights, inputs), clean, strict=True))


@pytest.mark.parametrize(
    ("sizes", "tokens", "dtype", "ranks", "reason"),
    [
        ((64, 16), 17, torch.half, 1, "1 to 16 tokens, not 17"),
        ((8192, 16), 9, torch.half, 2, "1 to 8 tokens, not 9"),
        ((64, 16), 0, torch.half, 1, "1 to 16 tokens, not 0"),
        ((64, 16), 1, torch.float, 1, "not float16 or bfloat16"),
        ((60, 16), 1, torch.half, 1, "hidden size is 60"),
        ((8200, 8), 1, torch.half, 1, "hidden size is 8200"),
        ((64, 328), 1, torch.half, 1, "low rank is 328"),
        ((48, 16), 1, torch.half, 4, "a share of 4 ranks"),
        ((64, 64), 1, torch.half, 8, "2 or 4 ranks, not 8"),
    ],
)
def test_refusals(sizes, tokens, dtype, ranks, reason):
    weights, inputs = (
        random_weights(*sizes, dtype, "cpu"),
        random_inputs(tokens, sizes[0], dtype, "cpu"),
    )
    assert reason in contract.refusal(weights, inputs, ranks)


@pytest.mark.parametrize(
    ("hidden", "dtype", "ranks", "reason"),
    [
        (64, torch.half, 1, "needs a channel"),
        (64, torch.bfloat16, 2, "takes float16"),
        (2592, torch.half, 2, "over 2560"),
    ],
)
def test_refusals_of_a_share(hidden, dtype, ranks, reason):
    weights, inputs = (
        random_weights(hidden, 8, dtype, "cpu"),
        random_inputs(1, hidden, dtype, "cpu"),
    )
    assert contract.refusal(weights, inputs, ranks) is None
    assert reason in contract.refusal(weights, inputs, ranks, is_share=True)


def test_a_refused_call_raises():
    weights, inputs = (
        random_weights(64, 16, torch.half, "cpu"),
        random_inputs(2, 64, torch.half, "cpu"),
    )
    with pytest.raises(ValueError, match=r"injection has shape \[1, 4\], not \[2, 4\]"):
        hc.mix(weights, inputs._replace(injection=inputs.injection[:1]))
    with pytest.raises(ValueError, match=r"state is not torch\.float16"):
        hc.mix(weights, inputs._replace(state=inputs.state.bfloat16()))
