"""The residual add and RMSNorm between a decoder's blocks.

sum = x + residual, kept in FP32; normed = sum / rms(sum) * (1 + weight), rounded once.
"""

from typing import Any, NamedTuple

import torch

from inference_patches.formats.packed import GROUP
from inference_patches.ops import library
from inference_patches.runtime import devices, native

MAX_WIDTH = native.limit("norm_width")
SCHEMA = "Tensor? residual, Tensor? norm_weight, float eps"


class Norm(NamedTuple):
    residual: torch.Tensor | None  # None before the first layer
    weight: torch.Tensor
    eps: float


class Normed(NamedTuple):
    values: torch.Tensor
    sum: torch.Tensor  # the next residual


def prepare(device: torch.device) -> None:
    devices.load("fused_add_rms_norm", device)


def weight_refusal(weight: torch.Tensor) -> str | None:
    if weight.dtype != torch.float16 or weight.ndim != 1 or not devices.is_aligned(weight):
        return "the norm's weight is not an aligned float16 vector"
    if (width := weight.shape[0]) % GROUP or not 0 < width <= MAX_WIDTH:
        return f"the norm is {width} wide, not a multiple of {GROUP} up to {MAX_WIDTH}"
    return None


def refusal(x: torch.Tensor, norm: Norm) -> str | None:
    residual, weight, _ = norm
    if reason := weight_refusal(weight):
        return reason
    if (x.dtype, x.shape[1:], x.device) != (weight.dtype, weight.shape, weight.device):
        return f"x is not rows of {len(weight)} float16 values on {weight.device}"
    wanted = torch.float32, x.shape, x.device
    if residual is not None and (residual.dtype, residual.shape, residual.device) != wanted:
        return "the residual is not float32, with the shape and device of x"
    return None


def reference(x: torch.Tensor, norm: Norm) -> Normed:
    total = x.float() if norm.residual is None else x.float() + norm.residual
    scaled = total * (total.square().mean(dim=-1, keepdim=True) + norm.eps).rsqrt()
    return Normed((scaled * (1 + norm.weight.float())).half(), total)


def native_norm(x: torch.Tensor, norm: Norm, total: torch.Tensor) -> tuple[object, ...]:
    """For any kernel that norms x and leaves the sum in `total`."""
    if reason := refusal(x, norm):
        raise ValueError(f"fused_add_rms_norm: {reason}")
    residual = None if norm.residual is None else devices.aligned(norm.residual)
    return residual, norm.weight, norm.eps, total


def allocate_sum(x: torch.Tensor) -> torch.Tensor:
    return x.new_empty(x.shape, dtype=torch.float32)


def allocate(x: torch.Tensor, *_: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return x.new_empty(x.shape), allocate_sum(x)


def norm_into(out: Normed, x: torch.Tensor, norm: Norm) -> None:
    native = native_norm(x, norm, out.sum)
    if x.is_cuda and x.shape[0]:
        devices.launch("fused_add_rms_norm", x.device, devices.aligned(x), native, out.values)
        return
    for target, values in zip(out, reference(x, norm), strict=True):
        target.copy_(values)


def run(x: torch.Tensor, *norm: Any) -> Normed:
    out = Normed(*allocate(x))
    norm_into(out, x, Norm(*norm))
    return out


_op = library.define(f"fused_add_rms_norm(Tensor x, {SCHEMA}) -> (Tensor, Tensor)", run, allocate)


def fused_add_rms_norm(x: torch.Tensor, norm: Norm) -> Normed:
    return Normed(*_op(x, *norm))
