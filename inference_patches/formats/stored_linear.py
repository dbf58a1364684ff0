"""One linear's tensors as checkpoints store them, and the values that they must not hold."""

from collections.abc import Mapping

import torch

from inference_patches.errors import CheckpointError

E4M3_MAX = 448.0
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


def to_e4m3(values: torch.Tensor) -> torch.Tensor:
    return values.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)
