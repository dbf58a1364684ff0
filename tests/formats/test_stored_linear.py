import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from inference_patches.errors import CheckpointError
from inference_patches.formats import packed, schemes, stored_linear
from inference_patches.formats.quantize import pack, quantize
from tests.oracles.weights import dense, random_stored


@given(
    format=st.sampled_from(["fp8", "fp8_block", "nvfp4", "fp16"]),
    rows=st.integers(1, 40),
    groups=st.integers(1, 9),
)
def test_packing_loses_nothing(format, rows, groups):
    stored = random_stored(format, rows, 16 * groups)
    unpacked = packed.unpack(pack(stored))
    torch.testing.assert_close(unpacked.double(), dense(stored), rtol=2e-7, atol=0)


@pytest.mark.parametrize("format", ["fp8", "nvfp4", "fp16"])
def test_packing_in_steps_gives_the_same_bytes(format, monkeypatch):
    stored = random_stored(format, 37, 64)
    whole = pack(stored).tensors()
    monkeypatch.setattr(packed, "_BYTES_PER_STEP", 300)
    assert all(map(torch.equal, pack(stored).tensors(), whole))


@pytest.mark.parametrize(("format", "error"), [("fp8", 0.03), ("fp8_block", 0.03), ("nvfp4", 0.11)])
def test_quantised_weights_are_near_the_originals(format, error):
    weight = torch.randn(64, 256)
    weight[3] = 0
    stored = quantize(weight, format)
    stored_linear.check("layer", stored)
    assert (dense(stored) - weight).norm() / weight.norm() < error


@pytest.mark.parametrize("byte", [0x7F, 0xFF])
@pytest.mark.parametrize(("format", "part"), [("fp8", "weight"), ("nvfp4", "weight_scale")])
def test_a_nan_byte_is_refused_by_name(format, part, byte):
    stored = random_stored(format, 8, 64)
    stored_linear.check("some.layer", stored)
    stored[part].view(torch.uint8)[5, 2] = byte
    with pytest.raises(CheckpointError, match=rf"some\.layer\.{part} holds NaN"):
        stored_linear.check("some.layer", stored)


@pytest.mark.parametrize("value", [0.0, 1e-45, torch.inf, torch.nan])
def test_an_unusable_global_scale_is_refused_by_name(value):
    with pytest.raises(CheckpointError, match=r"up\.weight_global_scale is zero or not finite"):
        stored_linear.check("up", {"weight_global_scale": torch.tensor([value])})


@pytest.mark.parametrize("multiplier", [1e-4, 1, 4])
def test_a_divisor_and_a_multiplier_give_the_same_weights(multiplier):
    stored = random_stored("nvfp4", 8, 32) | {"weight_global_scale": torch.tensor([1 / multiplier])}
    as_modelopt = {
        "weight": stored["weight_packed"].clone(),
        "weight_scale": stored["weight_scale"],
        "weight_scale_2": torch.tensor(float(multiplier)),
    }
    exact = dense(stored)
    for scheme, tensors in ((schemes.NVFP4, stored), (schemes.MODELOPT_NVFP4, as_modelopt)):
        weights = packed.unpack(scheme.pack(tensors)).double()
        torch.testing.assert_close(weights, exact, rtol=2e-7, atol=0)
