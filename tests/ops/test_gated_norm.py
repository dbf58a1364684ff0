import pytest
import torch

from inference_patches.ops import gated_norm
from inference_patches.suites import baselines
from tests.oracles.weights import roundings
from tests.support.tensors import activations, poisoned, same_bits

EPS = 1e-6


READOUTS = pytest.mark.parametrize("dtype", [torch.float32, torch.float16])


def random_inputs(rows, width, device, dtype=torch.float32):
    """Our recurrence's readout is FP32 and may be beyond FP16's range. vLLM's is FP16."""
    x, z = activations(rows, width, device).to(dtype), activations(rows, width, device)
    x *= 10 ** torch.empty(rows, 1, device=device).uniform_(-4, 7 if dtype == torch.float32 else 3)
    return x, z.mul_(5), (1 + torch.randn(width, device=device) / 3).half()


@pytest.mark.parametrize("gate", ["silu", "swish", "sigmoid"])
@pytest.mark.parametrize("width", [64, 128, 256])
@pytest.mark.parametrize("rows", [1, 3, 12, 17, 500])
@READOUTS
def test_agrees_with_fp64(device, rows, width, gate, dtype):
    inputs = random_inputs(rows, width, device, dtype)
    out, guards_intact = poisoned(rows, width, device)
    gated_norm.norm_into(out, *inputs, EPS, gate)
    x, z, weight = (tensor.cpu().double() for tensor in inputs)
    activation = torch.sigmoid if gate == "sigmoid" else torch.nn.functional.silu
    exact = torch.nn.functional.rms_norm(x, [width], weight, EPS) * activation(z)
    assert guards_intact() and roundings(out, exact) <= 1.5


def test_zero_rows_and_extreme_gates_stay_finite(device):
    x, z, weight = random_inputs(3, 128, device)
    x[0], z[1] = 0, -65504
    out = gated_norm.gated_norm(x, z, weight, EPS, "silu")
    assert not out[:2].any() and out[2].any() and out.isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize("gate", ["swish", "sigmoid"])
@pytest.mark.parametrize("width", [64, 128, 256])
@READOUTS
def test_the_served_norm_keeps_the_bits_of_vllms_kernel_at_any_size(width, gate, dtype):
    routed_norm = baselines.routed_norm()
    from inference_patches.hosts.vllm.layers.gated_norm import has_our_order, vllm_norm

    device = torch.device("cuda:0")
    gated_norm.prepare(device)
    edge = 2 * torch.cuda.get_device_properties(device).multi_processor_count
    for rows in [1, 12, 48, edge + 1, 4096] + [edge] * 40:
        inputs = *random_inputs(rows, width, device, dtype), EPS, gate
        theirs = vllm_norm(*inputs)
        assert has_our_order(inputs[0]) == (rows <= edge)
        assert rows > edge or same_bits(gated_norm.gated_norm(*inputs), theirs)
        assert same_bits(routed_norm(*inputs, True), theirs)
        assert same_bits(routed_norm(*inputs, True, True), gated_norm.gated_norm(*inputs))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, z, w: (x, z.float(), w, "silu"), "or z not float16"),
        (lambda x, z, w: (x, z[:1], w, "silu"), "not both rows"),
        (lambda x, z, w: (x[::2], z[::2], w, "silu"), "aligned and contiguous"),
        (lambda x, z, w: (x, z, w[:96], "silu"), "not one of the widths"),
        (lambda x, z, w: (x, z, w, "gelu"), "not SiLU or sigmoid"),
    ],
)
def test_a_call_outside_the_contract_says_why(device, change, message):
    x, z, weight, gate = change(*random_inputs(4, 128, device))
    with pytest.raises(ValueError, match=message):
        gated_norm.gated_norm(x, z, weight, EPS, gate)


def test_opcheck(device):
    inputs = [tensor.clone() for tensor in random_inputs(12, 128, device)]
    results = torch.library.opcheck(
        torch.ops.inference_patches.gated_norm.default, (*inputs, EPS, "silu")
    )
    assert set(results.values()) == {"SUCCESS"}
