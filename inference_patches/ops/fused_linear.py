"""A linear with the stream's norm before it, an MLP's SwiGLU behind it, or both.

It has the bits of `unfused`, and falls back on it for whatever its one launch cannot take.
"""

from typing import Any

import torch

from inference_patches.formats.packed import PackedWeight
from inference_patches.ops import act_and_mul, fused_add_rms_norm, library, linear
from inference_patches.ops.fused_add_rms_norm import Norm
from inference_patches.runtime import devices, native

Result = tuple[torch.Tensor, torch.Tensor]  # the product, and the norm's sum or else nothing
NO_NORM = None, None, 0.0
_MAX_NORMED_WIDTH = native.limit("gemv_width")  # one block must hold all of x


def prepare(device: torch.device) -> None:
    linear.prepare(device)
    fused_add_rms_norm.prepare(device)
    act_and_mul.prepare(device)


def _norms_on_the_way(x: torch.Tensor, weight: PackedWeight) -> bool:
    """Whether the linear's own kernel can norm x. For a batch, every block would norm it all."""
    fits = x.shape[1] <= _MAX_NORMED_WIDTH and weight.order is None
    return fits and not linear.on_tensor_cores(x)


def normed_apart(x: torch.Tensor, norm: Norm | None, total: torch.Tensor) -> torch.Tensor:
    if norm is None:
        return x
    normed = fused_add_rms_norm.Normed(x.new_empty(x.shape), total)
    fused_add_rms_norm.norm_into(normed, x, norm)
    return normed.values


def kernel_input(
    x: torch.Tensor, norm: Norm | None, weight: PackedWeight, total: torch.Tensor
) -> tuple[torch.Tensor, tuple[object, ...] | None]:
    """x, and the norm that is left to the kernel. Either way `total` gets the sum."""
    if norm is not None and x.is_cuda and _norms_on_the_way(x, weight):
        return devices.aligned(x), fused_add_rms_norm.native_norm(x, norm, total)
    return normed_apart(x, norm, total), None


def unfused(x: torch.Tensor, norm: Norm | None, weight: PackedWeight, swiglu: bool) -> Result:
    x, total = (
        (x, x.new_empty(0)) if norm is None else fused_add_rms_norm.fused_add_rms_norm(x, norm)
    )
    out = linear.linear(x, weight)
    return act_and_mul.activate(out) if swiglu else out, total


def linear_into(
    result: Result, x: torch.Tensor, norm: Norm | None, weight: PackedWeight, swiglu: bool
) -> None:
    out, total = result
    if reason := linear.call_refusal(x, weight):
        raise ValueError(f"fused_linear: {reason}")
    x, native_norm = kernel_input(x, norm, weight, total)
    if x.is_cuda and linear.reads_packed(x):
        linear.launch(out, x, weight, native_norm, swiglu)
    elif swiglu:
        act_and_mul.activate_into(out, linear.linear(x, weight))
    else:
        linear.linear_into(out, x, weight)


def allocate_sum(x: torch.Tensor, norm_weight: torch.Tensor | None) -> torch.Tensor:
    return x.new_empty(0) if norm_weight is None else fused_add_rms_norm.allocate_sum(x)


def optional_norm(residual: Any, weight: torch.Tensor | None, eps: float) -> Norm | None:
    return None if weight is None else Norm(residual, weight, eps)


def _allocate(
    x: torch.Tensor, _: Any, norm_weight: Any, __: float, swiglu: bool, weight: PackedWeight
) -> Result:
    width = weight.rows // 2 if swiglu else weight.rows
    return x.new_empty((x.shape[0], width)), allocate_sum(x, norm_weight)


def _run(
    x: torch.Tensor, residual: Any, norm_weight: Any, eps: float, swiglu: bool, weight: PackedWeight
) -> Result:
    result = _allocate(x, residual, norm_weight, eps, swiglu, weight)
    linear_into(result, x, optional_norm(residual, norm_weight, eps), weight, swiglu)
    return result


_op = library.define(
    f"fused_linear(Tensor x, {fused_add_rms_norm.SCHEMA}, bool swiglu, PackedWeight weight)"
    " -> (Tensor, Tensor)",
    _run,
    _allocate,
)


def fused_linear(x: torch.Tensor, norm: Norm | None, weight: PackedWeight, swiglu: bool) -> Result:
    """With `swiglu`, the product is silu(the first half of the rows) * the second half."""
    result: Result = _op(x, *(NO_NORM if norm is None else norm), swiglu, weight)
    return result
