"""A GDN layer's input projections: x to contiguous qkv, z, b and a, bit-equal to `unfused`.

The same launch clears the buffer that the layer's recurrence will write.
"""

from collections.abc import Sequence
from typing import Any

import torch

from inference_patches.formats.packed import PackedWeight
from inference_patches.ops import library, linear
from inference_patches.runtime import devices

Outputs = tuple[torch.Tensor, ...]  # qkv, z, b, a and zeros of z's shape, each [tokens, width]


def prepare(device: torch.device) -> None:
    linear.prepare(device)
    devices.load("gdn_projection", device)


def format_refusal(qkvz: str, ba: str) -> str | None:
    if qkvz == "fp16" or ba not in ("fp16", qkvz):
        return f"no kernel takes qkv/z in {qkvz} with b/a in {ba}"
    return None


def weight_refusal(qkvz: PackedWeight, ba: PackedWeight, qkv_width: int) -> str | None:
    if reason := linear.weight_refusal(qkvz) or linear.weight_refusal(ba):
        return reason
    if reason := format_refusal(qkvz.format, ba.format):
        return reason
    if (qkvz.columns, qkvz.codes.device) != (ba.columns, ba.codes.device):
        return "qkv/z and b/a differ in input width or device"
    if not 0 < qkv_width < qkvz.rows or ba.rows % 2:
        return "the rows do not split into qkv, z and equal b and a"
    return None


def refusal(x: torch.Tensor, qkvz: PackedWeight, ba: PackedWeight, qkv_width: int) -> str | None:
    """Why this call cannot be one launch, or None if it can."""
    if x.ndim != 2 or len(x) != 1:
        return "the fused kernel takes one token"
    return weight_refusal(qkvz, ba, qkv_width) or linear.input_refusal(x, qkvz)


def _widths(qkvz: PackedWeight, ba: PackedWeight, qkv_width: int) -> list[int]:
    return [qkv_width, qkvz.rows - qkv_width, ba.rows // 2, ba.rows - ba.rows // 2]


def unfused(x: torch.Tensor, qkvz: PackedWeight, ba: PackedWeight, qkv_width: int) -> Outputs:
    """Two linears, views of their results, and a fill. On a CPU this is the reference."""
    widths = _widths(qkvz, ba, qkv_width)
    qkv, z = linear.linear(x, qkvz).split(widths[:2], dim=-1)
    return qkv, z, *linear.linear(x, ba).split(widths[2:], dim=-1), torch.zeros_like(z)


def project_into(
    outputs: Sequence[torch.Tensor], x: torch.Tensor, qkvz: PackedWeight, ba: PackedWeight
) -> None:
    qkv_width = outputs[0].shape[-1]
    if x.is_cuda and refusal(x, qkvz, ba, qkv_width) is None:
        weights = map(linear.native_weight, (qkvz, ba))
        devices.launch("gdn_projection", x.device, linear.as_kernel_input(x), *weights, *outputs)
        return
    for output, values in zip(outputs, unfused(x, qkvz, ba, qkv_width), strict=True):
        output.copy_(values)


def _weights(fields: Sequence[Any]) -> tuple[PackedWeight, PackedWeight]:
    half = len(fields) // 2
    return PackedWeight(*fields[:half]), PackedWeight(*fields[half:])


def _allocate(x: torch.Tensor, qkv_width: int, *fields: Any) -> Outputs:
    widths = _widths(*_weights(fields), qkv_width)
    return tuple(x.new_empty((*x.shape[:-1], width)) for width in (*widths, widths[1]))


def _run(x: torch.Tensor, qkv_width: int, *fields: Any) -> Outputs:
    outputs = _allocate(x, qkv_width, *fields)
    project_into(outputs, x, *_weights(fields))
    return outputs


_op = library.define(
    f"gdn_projection(Tensor x, int qkv_width, {library.weight_schema('qkvz_')}, "
    f"{library.weight_schema('ba_')}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _run,
    _allocate,
)


def gdn_projection(
    x: torch.Tensor, qkvz: PackedWeight, ba: PackedWeight, qkv_width: int
) -> Outputs:
    outputs: Outputs = _op(x, qkv_width, *qkvz, *ba)
    return outputs
