"""Random modules and inputs of Flash-Next's sizes."""

import torch

from inference_patches.ops.hc import STREAMS, Weights

HIDDEN, LOWRANK = 2560, 320
DTYPES = {"FP16": torch.float16, "BF16": torch.bfloat16}


def random_weights(dtype: torch.dtype, device: torch.device, *, injects: bool = True) -> Weights:
    """The gains spread SiLU's and the sigmoids' arguments over their curved parts."""

    def normal(deviation: float, *shape: int) -> torch.Tensor:
        return (deviation * torch.randn(shape, device=device)).to(dtype)

    width = STREAMS * HIDDEN
    return Weights(
        norm=normal(0.3, width),
        # A view of padded rows, as in vLLM.
        down=normal(STREAMS / width**0.5, LOWRANK + 16, width)[: LOWRANK + STREAMS * injects],
        up=normal(2 / LOWRANK**0.5, width, LOWRANK),
        eps=1e-6,
    )


def random_inputs(tokens: int, dtype: torch.dtype, device: torch.device) -> list[torch.Tensor]:
    """The fields of `Inputs`."""
    widths = STREAMS * HIDDEN, HIDDEN, STREAMS
    return [2 * torch.randn(tokens, width, dtype=dtype, device=device) for width in widths]
