"""out = rms_norm(x) * weight * gate(z) over rows, in FP32 with one rounding. x may be FP32."""

from typing import Any

import torch

from inference_patches.ops import library
from inference_patches.runtime import devices

WIDTHS = (64, 128, 256)
IS_SILU = {"silu": True, "swish": True, "sigmoid": False}


def prepare(device: torch.device) -> None:
    devices.load("gated_norm", device)


def weight_refusal(weight: torch.Tensor, activation: str) -> str | None:
    if activation not in IS_SILU:
        return f"the gate is {activation}, not SiLU or sigmoid"
    if weight.dtype != torch.float16 or not devices.is_aligned(weight):
        return "the norm's weight is not aligned, contiguous float16"
    if weight.ndim != 1 or weight.shape[0] not in WIDTHS:
        return f"the norm's weight has shape {list(weight.shape)}, not one of the widths {WIDTHS}"
    return None


def refusal(x: torch.Tensor, z: torch.Tensor, weight: torch.Tensor, activation: str) -> str | None:
    if reason := weight_refusal(weight, activation):
        return reason
    if x.ndim != 2 or x.shape != z.shape or x.shape[1:] != weight.shape or not x.shape[0]:
        return f"x and z are not both rows of {len(weight)} values"
    if x.dtype not in (torch.float32, torch.float16) or z.dtype != torch.float16:
        return "x is not float32 or float16, or z not float16"
    if not all(t.device == weight.device and devices.is_aligned(t) for t in (x, z)):
        return f"x and z are not both aligned and contiguous on {weight.device}"
    return None


def reference(
    x: torch.Tensor, z: torch.Tensor, weight: torch.Tensor, eps: float, activation: str
) -> torch.Tensor:
    values, gate = x.float(), z.float().sigmoid()
    normed = values * (values.square().mean(dim=-1, keepdim=True) + eps).rsqrt() * weight.float()
    return (normed * (gate * z.float() if IS_SILU[activation] else gate)).to(z.dtype)


def norm_into(
    out: torch.Tensor,
    x: torch.Tensor,
    z: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    activation: str,
) -> None:
    if reason := refusal(x, z, weight, activation):
        raise ValueError(f"gated_norm: {reason}")
    if x.is_cuda:
        devices.launch("gated_norm", x.device, x, z, weight, eps, IS_SILU[activation], out)
    else:
        out.copy_(reference(x, z, weight, eps, activation))


def allocate(x: torch.Tensor, z: torch.Tensor, *_: Any) -> torch.Tensor:
    return z.new_empty(x.shape)


def _run(*arguments: Any) -> torch.Tensor:
    out = allocate(*arguments)
    norm_into(out, *arguments)
    return out


gated_norm = library.define(
    "gated_norm(Tensor x, Tensor z, Tensor weight, float eps, str activation) -> Tensor",
    _run,
    allocate,
)
