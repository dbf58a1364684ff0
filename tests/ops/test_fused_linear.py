"""fused_add_rms_norm and act_and_mul, alone and inside the linears."""

import pytest
import torch

from inference_patches.formats.quantize import pack
from inference_patches.ops import (
    act_and_mul,
    fused_add_rms_norm,
    fused_linear,
    gdn_projection,
    linear,
)
from inference_patches.runtime import devices
from inference_patches.suites.decode.samples import norm_sample
from tests.oracles.weights import dense, limit, random_stored, roundings
from tests.support.tensors import (
    ON_KERNELS,
    activations,
    poisoned,
    same_bits,
    sized,
    slow_to_emulate,
)

QUANTIZED = ["fp8", "fp8_block", "nvfp4", "int4 g32 zeros", "int4 g128", "int8 g64"]
FORMATS = pytest.mark.parametrize("format", [*QUANTIZED, "fp16"])


@pytest.mark.parametrize("width", [16, 272, 5120, 8192])
@pytest.mark.parametrize("has_residual", [True, False])
def test_the_norm_agrees_with_fp64_and_keeps_its_sum_in_fp32(device, width, has_residual):
    x, norm = norm_sample(33, width, device)
    norm.residual[0] *= 1000  # beyond FP16
    x[1] *= 1e-4
    norm = norm if has_residual else norm._replace(residual=None)
    (out, intact), (total, also_intact) = (
        poisoned(33, width, device, dtype) for dtype in (torch.half, torch.float)
    )
    fused_add_rms_norm.norm_into(fused_add_rms_norm.Normed(out, total), x, norm)
    exact = x.double() + (norm.residual if has_residual else 0)
    assert intact() and also_intact() and total.equal(exact.float())
    exact = exact / (exact.square().mean(1, keepdim=True) + 1e-6).sqrt()
    assert roundings(out, (exact * (1 + norm.weight.double())).cpu()) <= 1.1


@pytest.mark.parametrize("silu", [True, False])
def test_act_and_mul_agrees_with_fp64_for_every_gate(device, silu):
    z = torch.arange(-(2**15), 2**15).short().view(torch.half).nan_to_num().view(16, -1).to(device)
    x = activations(16, 2 * z.shape[1], device)[:, 8 : 8 + z.shape[1]].clamp(-1, 1)
    out, intact = poisoned(*z.shape, device)
    act_and_mul.product_into(out, x, z, silu)
    exact = x.double() / (1 + (-z.double()).exp()) * (z if silu else 1)
    assert intact()
    torch.testing.assert_close(out.double(), exact, rtol=2**-11 * 1.01, atol=2**-24)


@FORMATS
@pytest.mark.parametrize("tokens", [1, 2, 9, 17, 65, 193])
@pytest.mark.parametrize(("rows", "columns"), [(16, 48), (208, 5120), (48, 6144)])
@slow_to_emulate(lambda tokens, columns: tokens > 2 and columns > 48)
def test_keeps_the_bits_of_norm_linear_and_activation(device, format, tokens, rows, columns):
    stored = random_stored(format, rows, columns, device)
    weight, (x, norm) = pack(stored), norm_sample(tokens, columns, device)
    for each, gated in ((norm, False), (norm._replace(residual=None), True), (None, True)):
        out, intact = poisoned(tokens, rows // (1 + gated), device)
        total, also_intact = poisoned(tokens, columns, device, torch.float)
        fused_linear.linear_into((out, total), x, each, weight, gated)
        expected, expected_total = fused_linear.unfused(x, each, weight, gated)
        assert intact() and also_intact() and same_bits(out, expected)
        assert each is None or total.equal(expected_total)
    # In two steps, since a large gate would magnify the linear's rounding of a small `up`.
    both, _ = fused_linear.unfused(x, None, weight, False)
    assert roundings(both, x.cpu().double() @ dense(stored).T) <= limit(tokens)
    gate, up = both.cpu().double().chunk(2, dim=1)
    torch.testing.assert_close(out.cpu().double(), gate * gate.sigmoid() * up, rtol=5e-3, atol=5e-3)


@ON_KERNELS
@FORMATS
def test_one_token_is_one_launch_with_the_same_bits_on_many_inputs(device, monkeypatch, format):
    rows, draws = sized(device, (8704, 200), (272, 6))
    weight, ba = (pack(random_stored(*s, 5120, device)) for s in ((format, rows), ("fp16", 24)))
    inputs = [norm_sample(1, 5120, device) for _ in range(draws)]
    unfused = [
        [fused_linear.unfused(*each, w, gated)[0] for w, gated in ((weight, True), (ba, False))]
        for each in inputs
    ]
    launches, launch = [], devices.launch
    monkeypatch.setattr(devices, "launch", lambda *args: (launches.append(args[0]), launch(*args)))
    for each, (activated, gates) in zip(inputs, unfused, strict=True):
        assert same_bits(fused_linear.fused_linear(*each, weight, True)[0], activated)
        assert same_bits(gdn_projection.project_stream(*each, weight, ba)[1], gates)
    assert format == "fp16" or launches == ["linear", "gdn_projection"] * len(inputs)


@pytest.mark.parametrize("format", [*QUANTIZED, "int4 g64 act-order"])
@pytest.mark.parametrize("tokens", [1, 5, 16, 17, 64, 65])
@ON_KERNELS
@slow_to_emulate(lambda format, tokens: tokens > 5 and format != "fp8")
def test_the_gdn_projection_keeps_the_bits_of_a_norm_and_two_linears(device, format, tokens):
    x, norm = norm_sample(tokens, 2560, device)
    for ba_format in ("fp16", format):
        qkvz, ba = (pack(random_stored(*s, 2560, device)) for s in ((format, 132), (ba_format, 36)))
        sizes = (132, torch.half), (36, torch.half), (2560, torch.float)
        outputs, guards = zip(*(poisoned(tokens, n, device, t) for n, t in sizes), strict=True)
        gdn_projection.project_stream_into(outputs, x, norm, qkvz, ba)
        normed, total = fused_add_rms_norm.fused_add_rms_norm(x, norm)
        expected = linear.linear(normed, qkvz), linear.linear(normed, ba), total
        assert all(intact() for intact in guards) and all(map(same_bits, outputs, expected))


@FORMATS
@pytest.mark.parametrize("columns", [48, 1536, 4352])
@slow_to_emulate(lambda columns: columns != 1536)
def test_in_the_invariant_mode_a_row_has_the_same_bits_anywhere(
    device, monkeypatch, format, columns
):
    monkeypatch.setenv("VLLM_SM70_BATCH_INVARIANT", "1")
    weight, ba = (pack(random_stored(*s, columns, device)) for s in ((format, 80), ("fp16", 6)))
    batches = sized(device, (2, 8, 9, 16, 17, 32, 33, 64, 65, 200), (9, 34))
    x, norm = norm_sample(batches[-1], columns, device)

    def in_batches_of(tokens):
        results = []
        for rows, residual in zip(x.split(tokens), norm.residual.split(tokens), strict=True):
            own = rows, norm._replace(residual=residual), weight
            products = gdn_projection.project_stream(*own, ba)[:2]
            results.append(torch.cat((fused_linear.fused_linear(*own, True)[0], *products), dim=1))
        return torch.cat(results)

    alone = in_batches_of(1)
    assert all(same_bits(in_batches_of(m), alone) for m in batches)


@pytest.mark.parametrize("tokens", [1, 3])
def test_opcheck(device, tokens):
    x, norm = norm_sample(tokens, 64, device)
    weight, ba = (pack(random_stored(format, 16, 64, device)) for format in ("fp8", "fp16"))
    ops = torch.ops.inference_patches
    for op, arguments in (
        (ops.fused_add_rms_norm, (x, *norm)),
        (ops.activate, (x,)),
        (ops.fused_linear, (x, *norm, True, *weight)),
        (ops.fused_linear, (x, None, None, 0.0, False, *weight)),
        (ops.gdn_stream_projection, (x, *norm, *weight, *ba)),
    ):
        assert set(torch.library.opcheck(op.default, arguments).values()) == {"SUCCESS"}


def test_an_input_outside_the_contract_is_named(device):
    x, norm = norm_sample(2, 64, device)
    with pytest.raises(ValueError, match="residual is not float32"):
        fused_add_rms_norm.fused_add_rms_norm(x, norm._replace(residual=norm.residual.half()))
    with pytest.raises(ValueError, match="not a multiple of 16"):
        fused_add_rms_norm.fused_add_rms_norm(x[:, :24], norm._replace(weight=norm.weight[:24]))
    with pytest.raises(ValueError, match="multiple of 8"):
        act_and_mul.activate(x[:, :8])
