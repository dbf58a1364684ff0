import pytest
import torch

from inference_patches.formats.packed import pack_fp16
from inference_patches.formats.quantize import pack
from inference_patches.ops import gdn_projection, linear
from inference_patches.runtime import devices
from tests.oracles.weights import dense, random_stored, roundings
from tests.support.tensors import (
    ON_KERNELS,
    activations,
    poisoned,
    same_bits,
    sized,
    slow_to_emulate,
)

# Hidden size, and the widths of qkv, z and b.
SHAPES = [(5120, 2560, 1536, 12), (2560, 640, 384, 3), (6144, 130, 67, 1), (64, 50, 50, 48)]
QUANTIZED = ["fp8", "fp8_block", "nvfp4", "int4 g32 zeros", "int4 g128", "int8 g64"]
FORMATS = [(qkvz, ba) for qkvz in QUANTIZED for ba in ("fp16", qkvz)]
FORMATS += [("fp16", "fp16"), ("int4 g128", "int4 g32 zeros")]


def random_layer(hidden, qkv, z, heads, device, formats=("fp8", "fp16")):
    return (
        random_stored(formats[0], qkv + z, hidden, device),
        random_stored(formats[1], 2 * heads, hidden, device),
    )


@pytest.mark.parametrize(
    ("shape", "tokens", "formats"),
    [
        (shape, tokens, FORMATS[0])
        for shape in [*SHAPES, (40, 50, 50, 48)]
        for tokens in (1, 2, 9, 32, 64, 65)
    ]
    + [
        (shape, m, formats)
        for shape in SHAPES[1:]
        for m in (1, 7, 16, 40)
        for formats in FORMATS[1:]
    ],
)
@slow_to_emulate(lambda shape, tokens: shape == SHAPES[0] or (shape[0] > 64 and tokens > 1))
def test_keeps_the_bits_of_two_linears_and_agrees_with_fp64(device, shape, tokens, formats):
    hidden, *widths = (*shape, shape[3], shape[2])
    stored = random_layer(*shape, device, formats)
    qkvz, ba = map(pack, stored)
    x = activations(tokens, hidden, device)
    outputs, guards = zip(*(poisoned(tokens, width, device) for width in widths), strict=True)
    gdn_projection.project_into(outputs, x, qkvz, ba)

    assert all(intact() for intact in guards)
    assert not outputs[4].view(torch.int16).any()
    joined = torch.cat(outputs[:4], dim=1)
    assert same_bits(joined, torch.cat((linear.linear(x, qkvz), linear.linear(x, ba)), dim=1))
    exact = x.cpu().double() @ torch.cat([dense(weight) for weight in stored]).T
    assert roundings(joined, exact) <= 1.5


@ON_KERNELS
@pytest.mark.parametrize("formats", FORMATS)
@pytest.mark.parametrize("tokens", [1, 4, 16, 64])
def test_a_small_batch_is_one_launch_with_the_same_bits(device, monkeypatch, formats, tokens):
    shape, count = sized(device, (SHAPES[0], 500), ((1040, 64, 48, 12), 2 * tokens))
    qkvz, ba = map(pack, random_layer(*shape, device, formats))
    inputs = activations(count, shape[0], device).split(tokens)
    unfused = [torch.cat(gdn_projection.unfused(x, qkvz, ba, shape[1]), dim=1) for x in inputs]

    launches, launch = [], devices.launch
    monkeypatch.setattr(devices, "launch", lambda *args: (launches.append(args[0]), launch(*args)))
    fused = [torch.cat(gdn_projection.gdn_projection(x, qkvz, ba, shape[1]), dim=1) for x in inputs]
    assert launches == ["gdn_projection"] * len(inputs)
    assert same_bits(torch.cat(fused), torch.cat(unfused))


@pytest.mark.parametrize("formats", [("nvfp4", "fp8"), ("fp16", "fp8")])
def test_other_formats_keep_the_unfused_route(device, formats):
    qkvz, ba = map(pack, random_layer(64, 32, 16, 2, device, formats))
    x = activations(1, 64, device)
    assert "no kernel takes" in gdn_projection.refusal(x, qkvz, ba, 32)
    qkv, _, _, a, _ = gdn_projection.gdn_projection(x, qkvz, ba, 32)
    assert same_bits(qkv, linear.linear(x, qkvz)[:, :32])
    assert same_bits(a, linear.linear(x, ba)[:, 2:])


def test_b_and_a_of_unequal_widths_are_refused():
    qkvz, ba = map(pack, random_layer(64, 32, 16, 2, "cpu"))
    x, odd = activations(1, 64, "cpu"), pack_fp16(torch.ones(5, 64).half())
    assert gdn_projection.refusal(x, qkvz, ba, 32) is None
    assert "equal b and a" in gdn_projection.refusal(x, qkvz, odd, 32)


@pytest.mark.parametrize("tokens", [1, 3])
def test_opcheck_and_contiguous_outputs(device, tokens):
    qkvz, ba = map(pack, random_layer(64, 32, 16, 2, device))
    arguments = (torch.randn(tokens, 64).half().to(device), 32, *qkvz, *ba)
    op = torch.ops.inference_patches.gdn_projection.default
    assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}
    assert [out.stride() for out in op(*arguments)] == [(32, 1), (16, 1), (2, 1), (2, 1), (16, 1)]
