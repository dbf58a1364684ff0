"""`--quantization fp8`: a 16-bit matrix becomes channel FP8 as it is read, and is never held."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from inference_patches.errors import CheckpointError
from inference_patches.formats import packed, quantize, schemes
from inference_patches.formats.schemes import Scheme, Shaped, Size

_VALUES_AT_ONCE = 1 << 22  # bounds the FP32 temporaries


@dataclass(frozen=True)
class OnlineScheme(Scheme):
    @property
    def required(self) -> list[str]:
        return ["weight"]

    def needed_dtype(self, name: str, dtype: torch.dtype) -> torch.dtype:
        return schemes.UNQUANTIZED.needed_dtype(name, dtype)

    def size_bytes(self, stored: Mapping[str, Shaped], held: Scheme) -> int:
        """A mixture's experts may be stacked."""
        shapes = (tensor.shape for tensor in stored.values() if len(tensor.shape) > 1)
        return sum(packed.size_bytes(self.format, math.prod(s[:-1]), s[-1]) for s in shapes)

    def read(
        self,
        module: str,
        name: str,
        tensor: torch.Tensor,
        size: Size,
        held: Scheme,
        device: torch.device,
    ) -> dict[str, torch.Tensor]:
        """Whole rows are rounded, so the weights are the same at any number of ranks."""
        pieces = tensor.split(max(1, _VALUES_AT_ONCE // tensor.shape[1]))
        rounded = [quantize.quantize(rows.to(device).float(), self.format) for rows in pieces]
        read = {part: torch.cat([piece[part] for piece in rounded]) for part in self.parts}
        if not read["weight_scale"].isfinite().all():
            raise CheckpointError(f"{module}.{name} holds NaN or infinity: download it again.")
        return read


FP8 = OnlineScheme("16-bit, rounded to FP8", "fp8", schemes.FP8_CHANNEL.parts)
