import pytest
import torch

from inference_patches.formats import packed, table
from inference_patches.formats.quantize import pack
from tests.oracles.weights import INTEGER_FORMATS, dense, random_stored


def unpacked(weight):
    assert packed.layout_refusal(weight) is None
    return packed.unpack(weight)[:, : weight.columns].double()


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(("rows", "columns"), [(8, 256), (7, 576), (5, 42), (1, 2)])
@pytest.mark.parametrize("format", [*INTEGER_FORMATS, "int8 g32 act-order", "int8"])
def test_integers_lose_nothing(format, rows, columns, in_place):
    stored = random_stored(format, rows, columns)
    exact = dense(stored)
    assert torch.equal(unpacked(pack(stored, in_place)), exact)
    assert in_place or torch.equal(dense(stored), exact)


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16])
def test_every_16_bit_scale_is_kept(dtype):
    """A row's scales span 2^32 or, of FP16, all that there is."""
    every = torch.arange(-(1 << 15), 1 << 15).short().view(dtype)
    every = every[every.isfinite() & (every.abs() < 2.0**120)]
    largest = torch.full_like(every, 65504) if dtype == torch.half else -every.double() * 2**32
    scales = torch.stack((every, largest.double().clamp(-(2.0**120), 2.0**120).to(dtype)), dim=1)
    stored = random_stored("int4 g16", len(scales), 32)._replace(scales=scales)
    assert torch.equal(unpacked(pack(stored)), dense(stored))


def test_fp32_scales_are_exact_by_channel_and_have_11_bits_in_groups():
    stored = random_stored("int4", 8, 64)._replace(scales=torch.rand(8, 1) * 1e-7)
    assert torch.equal(unpacked(pack(stored)), dense(stored).float().double())
    scales = torch.tensor([1 - 2.0**-20, 0.3]).repeat(8, 1) * 2.0**-30
    stored = stored._replace(scales=scales, group_size=32)
    torch.testing.assert_close(unpacked(pack(stored)), dense(stored), rtol=2.0**-11, atol=0)


def test_what_changes_nothing_takes_no_room():
    stored = random_stored("int4 g32", 8, 64)
    plain = stored._replace(zeros=torch.full((8, 2), 8).byte(), group_index=torch.arange(64) // 32)
    assert len(pack(plain).tensors()) == 3


def test_stacked_experts_keep_their_own_orders():
    stored = random_stored("int4 g32 zeros act-order", 3 * 8, 64, experts=3)
    stack, exact = pack(stored), dense(stored)
    experts = [stack.row_range(start, start + 8) for start in (16, 0)]
    assert torch.equal(unpacked(stack), exact)
    assert torch.equal(unpacked(packed.concatenate(experts)), torch.cat((exact[16:], exact[:8])))


@pytest.mark.parametrize("other", [("int4 g64", 8), ("int4 g32 zeros", 8), ("int4 g32", 6)])
def test_other_layouts_do_not_concatenate(other):
    with pytest.raises(ValueError, match="one layout"):
        packed.concatenate([pack(random_stored(*w, 64)) for w in (other, ("int4 g32", 8))])


@pytest.mark.parametrize("format", [*table.FORMATS, "int4 g32 zeros", "int8 g64 zeros"])
def test_the_size_is_that_of_the_tensors(format):
    weight = pack(random_stored(format, 24, 336))
    size = packed.size_bytes(weight.format, 24, 336, weight.group_size, weight.zeros is not None)
    assert size == sum(tensor.nbytes for tensor in weight.tensors())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bits": 3}, "4-bit or 8-bit"),
        ({"group_size": 48}, "group size is 48"),
        ({"scales": torch.ones(8, 3)}, r"shape \[8, 3\], not \[8, 2\]"),
        ({"zeros": torch.ones(8, 2)}, "not uint8"),
        ({"zeros": torch.full((8, 2), 16).byte()}, "a zero point is 16"),
        ({"group_index": torch.arange(64) // 33}, "in groups of 32"),
        ({"group_index": torch.arange(32) // 32}, "in groups of 32"),
    ],
)
def test_what_is_not_a_weight_says_why(change, message):
    with pytest.raises(ValueError, match=message):
        pack(random_stored("int4 g32", 8, 64)._replace(**change))
