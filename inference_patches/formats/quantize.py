"""Rounds a matrix to each format, as compressed-tensors and Qwen store it."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch.nn.functional import pad

from inference_patches.formats import packed, schemes, words
from inference_patches.formats.stored_linear import E4M3_MAX, Stored, to_e4m3

E2M1_MAX = 6.0
_SMALLEST_PEAK = 1e-20  # keeps the scale of a matrix of zeros finite
_SCHEMES = (schemes.FP8_CHANNEL, schemes.OFFICIAL_FP8_BLOCK, schemes.NVFP4, schemes.UNQUANTIZED)


class Integers(NamedTuple):
    """The arguments of `packed.pack_integers`."""

    bits: int
    codes: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor | None
    group_size: int
    group_index: torch.Tensor | None = None


def _quantize_fp8(weight: torch.Tensor) -> Stored:
    scale = (weight.abs().amax(dim=1, keepdim=True) / E4M3_MAX).bfloat16()
    return {"weight": to_e4m3((weight / scale.float()).nan_to_num()), "weight_scale": scale}


def _quantize_fp8_block(weight: torch.Tensor) -> Stored:
    (rows, columns), size = weight.shape, packed.BLOCK
    padded = pad(weight, (0, -columns % size, 0, -rows % size))
    blocks = padded.view(len(padded) // size, size, -1, size)
    scales = (blocks.abs().amax(dim=(1, 3), keepdim=True) / E4M3_MAX).bfloat16()
    codes = to_e4m3((blocks / scales.float()).nan_to_num().view_as(padded)[:rows, :columns])
    return {"weight": codes.contiguous(), "weight_scale_inv": scales[:, 0, :, 0]}


def _quantize_nvfp4(weight: torch.Tensor) -> Stored:
    groups = weight.unflatten(1, (-1, packed.GROUP))
    divisor = E4M3_MAX * E2M1_MAX / weight.abs().max().clamp(min=_SMALLEST_PEAK)
    scales = to_e4m3(groups.abs().amax(dim=-1) * divisor / E2M1_MAX)
    values = (groups * divisor / scales.float()[..., None]).nan_to_num().flatten(1)
    magnitudes = weight.new_tensor(words.E2M1_MAGNITUDES)
    nearest = torch.bucketize(values.abs(), (magnitudes[:-1] + magnitudes[1:]) / 2, out_int32=True)
    codes = nearest.to(torch.uint8) | (values < 0).to(torch.uint8) << 3
    return {
        "weight_packed": words.join_nibbles(codes),
        "weight_scale": scales,
        "weight_global_scale": divisor.reshape(1),
    }


def quantize(weight: torch.Tensor, format: str) -> Stored:
    """Round an FP32 matrix to nearest in a packed format."""
    if format == "fp16":
        return {"weight": weight.half()}
    rounders = {"fp8": _quantize_fp8, "fp8_block": _quantize_fp8_block, "nvfp4": _quantize_nvfp4}
    return rounders[format](weight)


def pack(stored: Stored | Integers, in_place: bool = False) -> packed.PackedWeight:
    """What `quantize` made, or integers."""
    if isinstance(stored, tuple):
        return packed.pack_integers(*stored, in_place)
    scheme = next(scheme for scheme in _SCHEMES if scheme.parts.keys() == stored.keys())
    size = scheme.matrix_shape(stored)
    return scheme.pack(
        {name: scheme.spread(name, t, *size) for name, t in stored.items()}, in_place
    )


def rounded(row_ranges: Iterable[torch.Tensor], format: str) -> packed.PackedWeight:
    """From an FP32 matrix that comes some rows at a time, since a whole head may not fit."""
    return packed.concatenate([pack(quantize(rows, format)) for rows in row_ranges])
