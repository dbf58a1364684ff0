"""One linear's tensors as checkpoints store them: checked and packed, or made."""

from collections.abc import Mapping

import torch
from torch.nn.functional import pad

from inference_patches.errors import CheckpointError
from inference_patches.formats import packed, words

E4M3_MAX = 448.0
E2M1_MAX = 6.0
_GLOBAL_SCALES = ("weight_global_scale", "weight_scale_2")  # the second is ModelOpt's

Stored = Mapping[str, torch.Tensor]  # by the last part of the tensor's name


def check(name: str, stored: Stored) -> None:
    """Refuse the values that the kernels would turn into wrong numbers without a sign."""
    for part, tensor in stored.items():
        if tensor.dtype == torch.float8_e4m3fn:
            # As int8 and as uint8, the two NaN bytes are the largest values: no temporary needed.
            if tensor.view(torch.int8).max() == 0x7F or tensor.view(torch.uint8).max() == 0xFF:
                raise CheckpointError(f"{name}.{part} holds NaN: download or quantise it again.")
        elif tensor.is_floating_point():
            factor = tensor.reciprocal() if part in _GLOBAL_SCALES else tensor
            if not (tensor.isfinite() & factor.isfinite()).all():
                fault = "is zero or not finite" if factor is not tensor else "holds NaN or infinity"
                raise CheckpointError(f"{name}.{part} {fault}: download or quantise it again.")


def pack(stored: Stored, in_place: bool = False) -> packed.PackedWeight:
    """Scales may be as stored, or spread over the rows, as after fusing or splitting shards.

    `in_place` may overwrite the codes: a second copy of an LM head would not fit a full card.
    """
    if "weight_packed" in stored:
        nibbles = stored["weight_packed"]
        divisors = stored["weight_global_scale"].float().flatten().expand(len(nibbles))
        return packed.pack_nvfp4(nibbles, stored["weight_scale"], 1 / divisors, in_place)
    codes = stored["weight"]
    if "weight_scale_2" in stored:
        multipliers = stored["weight_scale_2"].float().flatten().expand(len(codes))
        return packed.pack_nvfp4(codes, stored["weight_scale"], multipliers, in_place)
    if "weight_scale_inv" in stored:  # multiplies, despite its name
        scales = stored["weight_scale_inv"]
        if len(scales) != len(codes):
            scales = scales.repeat_interleave(packed.BLOCK, dim=0)
        return packed.pack_fp8_block(codes, scales[: len(codes) : packed.QUAD], in_place)
    if "weight_scale" in stored:
        return packed.pack_fp8(codes, stored["weight_scale"].flatten().expand(len(codes)), in_place)
    return packed.pack_fp16(codes)


def to_e4m3(values: torch.Tensor) -> torch.Tensor:
    return values.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)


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
    divisor = E4M3_MAX * E2M1_MAX / weight.abs().max()
    scales = to_e4m3(groups.abs().amax(dim=-1) * divisor / E2M1_MAX)
    values = (groups * divisor / scales.float()[..., None]).nan_to_num().flatten(1)
    magnitudes = weight.new_tensor(words.E2M1_MAGNITUDES)
    nearest = torch.bucketize(values.abs(), (magnitudes[:-1] + magnitudes[1:]) / 2, out_int32=True)
    codes = nearest.to(torch.uint8) | (values < 0).to(torch.uint8) << 3
    return {
        "weight_packed": codes[:, 0::2] | codes[:, 1::2] << 4,
        "weight_scale": scales,
        "weight_global_scale": divisor.reshape(1),
    }


def quantize(weight: torch.Tensor, format: str) -> Stored:
    """Round an FP32 matrix to nearest in a packed format."""
    if format == "fp16":
        return {"weight": weight.half()}
    rounders = {"fp8": _quantize_fp8, "fp8_block": _quantize_fp8_block, "nvfp4": _quantize_nvfp4}
    return rounders[format](weight)
