"""out = x * gate(z) in FP32 with one rounding: an MLP's activation, and attention's output gate."""

import torch

from inference_patches.ops import library
from inference_patches.runtime import devices, native

UNIT = native.limit("unit_values")


def prepare(device: torch.device) -> None:
    devices.load("act_and_mul", device)


def refusal(x: torch.Tensor, z: torch.Tensor) -> str | None:
    if x.ndim != 2 or x.shape != z.shape or x.shape[1] % UNIT:
        return f"x and z are not both rows of the same multiple of {UNIT} values"
    if not x.dtype == z.dtype == torch.float16 or x.device != z.device:
        return "x and z are not both float16 on one device"
    return None


def reference(x: torch.Tensor, z: torch.Tensor, silu: bool) -> torch.Tensor:
    # In FP64, where it does not show that torch's sigmoid differs by a value's place in a tensor.
    return (x * z.double().sigmoid() * (z if silu else 1)).half()


def product_into(out: torch.Tensor, x: torch.Tensor, z: torch.Tensor, silu: bool) -> None:
    """The gate is z * sigmoid(z) with `silu`, else sigmoid(z). `out` may be x."""
    if reason := refusal(x, z):
        raise ValueError(f"act_and_mul: {reason}")
    if x.is_cuda and x.numel():
        devices.launch("act_and_mul", x.device, devices.rows(x), devices.rows(z), silu, out)
    else:
        out.copy_(reference(x, z, silu))


def allocate_half(gate_up: torch.Tensor) -> torch.Tensor:
    return gate_up.new_empty((gate_up.shape[0], gate_up.shape[1] // 2))


def activate_into(out: torch.Tensor, gate_up: torch.Tensor) -> None:
    """silu(first half) * second half."""
    gate, up = gate_up.chunk(2, dim=1)
    product_into(out, up, gate, silu=True)


def _run(gate_up: torch.Tensor) -> torch.Tensor:
    out = allocate_half(gate_up)
    activate_into(out, gate_up)
    return out


activate = library.define("activate(Tensor gate_up) -> Tensor", _run, allocate_half)
