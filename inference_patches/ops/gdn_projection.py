"""A GDN layer's input projections: x to contiguous qkv, z, b and a, bit-equal to `unfused`.

The same launch clears the buffer that vLLM's recurrence will write. Our own needs neither that
nor contiguous parts, so `project_stream` leaves the two products whole, and takes in the norm.
It takes any two weights that read one input, such as a shared expert's and a router's.
"""

from collections.abc import Sequence
from typing import Any

import torch

from inference_patches import envs
from inference_patches.formats.packed import PackedWeight
from inference_patches.ops import fused_add_rms_norm, fused_linear, library, linear
from inference_patches.runtime import devices, native

MAX_TOKENS = native.limit("projection_tokens")
Outputs = tuple[torch.Tensor, ...]  # qkv, z, b, a and zeros of z's shape, each [tokens, width]


def prepare(device: torch.device) -> None:
    fused_linear.prepare(device)
    devices.load("gdn_projection", device)


def format_refusal(qkvz: str, ba: str) -> str | None:
    if ba not in ("fp16", qkvz):
        return f"no kernel takes qkv/z in {qkvz} with b/a in {ba}"
    return None


def _launch_refusal(x: torch.Tensor, qkvz: PackedWeight, ba: PackedWeight) -> str | None:
    if x.ndim != 2 or not 0 < x.shape[0] <= MAX_TOKENS:
        return f"the fused kernels take 1 to {MAX_TOKENS} tokens"
    if reason := format_refusal(qkvz.format, ba.format):
        return reason
    if (qkvz.columns, qkvz.codes.device) != (ba.columns, ba.codes.device):
        return "qkv/z and b/a differ in input width or device"
    if qkvz.order is not None or ba.order is not None:
        return "with act-order, each weight reads x in its own order"
    if min(qkvz.rows, ba.rows) < 2:
        return "the kernels write each product in two parts"
    return linear.call_refusal(x, qkvz)


def refusal(x: torch.Tensor, qkvz: PackedWeight, ba: PackedWeight, qkv_width: int) -> str | None:
    """Why this call cannot be one launch, or None if it can."""
    if not 0 < qkv_width < qkvz.rows or ba.rows % 2:
        return "the rows do not split into qkv, z and equal b and a"
    return _launch_refusal(x, qkvz, ba)


def _widths(qkvz: PackedWeight, ba: PackedWeight, qkv_width: int) -> list[int]:
    return [qkv_width, qkvz.rows - qkv_width, ba.rows - ba.rows // 2, ba.rows // 2]


def unfused(x: torch.Tensor, qkvz: PackedWeight, ba: PackedWeight, qkv_width: int) -> Outputs:
    """Two linears, views of their results, and a fill. On a CPU this is the reference."""
    widths = _widths(qkvz, ba, qkv_width)
    qkv, z = linear.linear(x, qkvz).split(widths[:2], dim=-1)
    return qkv, z, *linear.linear(x, ba).split(widths[2:], dim=-1), torch.zeros_like(z)


def _launch(
    outputs: Sequence[torch.Tensor | None], x: torch.Tensor, norm: object, *weights: PackedWeight
) -> None:
    arguments = norm, *map(linear.native_weight, weights), envs.BATCH_INVARIANT.is_on(), *outputs
    devices.launch("gdn_projection", x.device, linear.as_kernel_input(x, weights[0]), *arguments)


def project_into(
    outputs: Sequence[torch.Tensor], x: torch.Tensor, qkvz: PackedWeight, ba: PackedWeight
) -> None:
    qkv_width = outputs[0].shape[-1]
    if x.is_cuda and refusal(x, qkvz, ba, qkv_width) is None:
        _launch(outputs, x, None, qkvz, ba)
        return
    for output, values in zip(outputs, unfused(x, qkvz, ba, qkv_width), strict=True):
        output.copy_(values)


def _allocate(x: torch.Tensor, qkv_width: int, qkvz: PackedWeight, ba: PackedWeight) -> Outputs:
    widths = _widths(qkvz, ba, qkv_width)
    return tuple(x.new_empty((*x.shape[:-1], width)) for width in (*widths, widths[1]))


def _run(x: torch.Tensor, qkv_width: int, qkvz: PackedWeight, ba: PackedWeight) -> Outputs:
    outputs = _allocate(x, qkv_width, qkvz, ba)
    project_into(outputs, x, qkvz, ba)
    return outputs


_op = library.define(
    "gdn_projection(Tensor x, int qkv_width, PackedWeight qkvz, PackedWeight ba)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _run,
    _allocate,
)


def gdn_projection(
    x: torch.Tensor, qkvz: PackedWeight, ba: PackedWeight, qkv_width: int
) -> Outputs:
    outputs: Outputs = _op(x, qkv_width, qkvz, ba)
    return outputs


def project_stream_into(
    outputs: Outputs,
    x: torch.Tensor,
    norm: fused_add_rms_norm.Norm | None,
    qkvz: PackedWeight,
    ba: PackedWeight,
) -> None:
    """`outputs` are qkv/z, b/a and the norm's sum."""
    *products, total = outputs
    if x.is_cuda and _launch_refusal(x, qkvz, ba) is None:
        parts = (*products[0].tensor_split([qkvz.rows // 2], 1), *products[1].chunk(2, 1), None)
        _launch(parts, *fused_linear.kernel_input(x, norm, qkvz, total), qkvz, ba)
        return
    x = fused_linear.normed_apart(x, norm, total)
    for product, weight in zip(products, (qkvz, ba), strict=True):
        linear.linear_into(product, x, weight)


def _allocate_stream(
    x: torch.Tensor, _: Any, norm_weight: Any, __: float, *weights: PackedWeight
) -> Outputs:
    products = (x.new_empty((x.shape[0], weight.rows)) for weight in weights)
    return *products, fused_linear.allocate_sum(x, norm_weight)


def _run_stream(
    x: torch.Tensor, residual: Any, norm_weight: Any, eps: float, *weights: PackedWeight
) -> Outputs:
    outputs = _allocate_stream(x, residual, norm_weight, eps, *weights)
    norm = fused_linear.optional_norm(residual, norm_weight, eps)
    project_stream_into(outputs, x, norm, *weights)
    return outputs


_stream_op = library.define(
    f"gdn_stream_projection(Tensor x, {fused_add_rms_norm.SCHEMA}, PackedWeight qkvz, "
    "PackedWeight ba) -> (Tensor, Tensor, Tensor)",
    _run_stream,
    _allocate_stream,
)


def project_stream(
    x: torch.Tensor, norm: fused_add_rms_norm.Norm | None, qkvz: PackedWeight, ba: PackedWeight
) -> Outputs:
    outputs: Outputs = _stream_op(x, *(fused_linear.NO_NORM if norm is None else norm), qkvz, ba)
    return outputs
