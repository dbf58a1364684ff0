"""The ways in which published checkpoints store a quantised linear."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import torch

from inference_patches.errors import CheckpointError
from inference_patches.formats import packed
from inference_patches.formats.packed import BLOCK, GROUP, PackedWeight

# Activations stay FP16, so their scales are read by nobody.
ACTIVATION_SCALES = ("input_scale", "input_global_scale")


class Shaped(Protocol):
    """A tensor, or its header."""

    @property
    def dtype(self) -> torch.dtype: ...
    @property
    def shape(self) -> Sequence[int]: ...


class Part(NamedTuple):
    """One tensor. An element of it covers this many rows and inputs; 0 stands for all."""

    dtype: torch.dtype
    rows: int = 0
    inputs: int = 0

    def shape(self, rows: int, inputs: int) -> list[int]:
        return [-(-rows // (self.rows or rows)), -(-inputs // (self.inputs or inputs))]

    def fits(self, shape: Sequence[int], rows: int, inputs: int) -> bool:
        """Tools add and drop axes of one."""
        lines, columns = self.shape(rows, inputs)
        return math.prod(shape) == lines * columns and (shape or [1])[0] == lines

    def takes(self, dtype: torch.dtype) -> bool:
        """A copy would convert without a word, and turn codes into numbers or the reverse."""
        if self.dtype.itemsize == 1:
            return dtype == self.dtype
        return dtype.is_floating_point and dtype.itemsize > 1


class Scheme(NamedTuple):
    name: str
    format: str  # once packed
    parts: dict[str, Part]  # by the last word of the tensor's name, the codes first
    divides: bool = False  # by its last scale, where the others multiply

    @property
    def input_granule(self) -> int:
        """Ranks can split the inputs only at multiples of this."""
        return min(GROUP, max(part.inputs for part in self.parts.values()))

    def matrix_shape(self, stored: Mapping[str, Shaped]) -> tuple[int, int]:
        name, codes = next(iter(self.parts.items()))
        shape = stored[name].shape or [1]
        return shape[0], shape[-1] * codes.inputs

    def misfit(self, module: str, stored: Mapping[str, Shaped]) -> str | None:
        """Why the module's tensors are not in this scheme, or None if they are."""
        if missing := [name for name in self.parts if name not in stored]:
            return f"The checkpoint has no {module}.{missing[0]}, which {self.name} needs"
        size = self.matrix_shape(stored)
        for name, part in self.parts.items():
            dtype, shape, expected = stored[name].dtype, list(stored[name].shape), part.shape(*size)
            if not part.takes(dtype):
                return f"{module}.{name} is {dtype}, and {self.name} needs {part.dtype}"
            if not part.fits(shape, *size):
                return f"{module}.{name} has shape {shape}, and {self.name} needs {expected}"
        return None

    def check(self, module: str, stored: Mapping[str, Shaped]) -> None:
        if reason := self.misfit(module, stored):
            raise CheckpointError(f"{reason}. Download it again.")

    def cut_at(self, inputs: int) -> "Scheme":
        """For a rank with so many of the inputs: if they end inside a block, a scale a group."""
        if self.format != "fp8_block" or not inputs % BLOCK:
            return self
        _, scales = self.parts
        return self._replace(parts=_E4M3 | {scales: self.parts[scales]._replace(inputs=GROUP)})

    def spread(self, name: str, tensor: torch.Tensor, rows: int, inputs: int) -> torch.Tensor:
        """A stored part as a matrix with a line for each row, or one line for all of them."""
        part, lines = self.parts[name], tensor.reshape(len(tensor) if tensor.ndim else 1, -1)
        if part.rows > 1:
            lines = lines.repeat_interleave(part.rows, dim=0)[:rows]
            lines = lines.repeat_interleave(BLOCK // part.inputs, dim=1)
            return lines[:, : part.shape(rows, inputs)[1]]
        return lines

    def pack(self, spread: Mapping[str, torch.Tensor], in_place: bool = True) -> PackedWeight:
        """`in_place` overwrites the codes: a second LM head would not fit a full card."""
        codes, *scales = (spread[name] for name in self.parts)
        if self.format == "fp16":
            return packed.pack_fp16(codes, in_place)
        if self.format == "fp8_block":
            return packed.pack_fp8_block(codes, scales[0][:: packed.ROW_GROUP], in_place)
        row_scales = scales[-1].float().flatten().expand(len(codes))
        if self.format == "fp8":
            return packed.pack_fp8(codes, row_scales, in_place)
        return packed.pack_nvfp4(
            codes, scales[0], 1 / row_scales if self.divides else row_scales, in_place
        )


_E4M3 = {"weight": Part(torch.float8_e4m3fn, 1, 1)}
_NIBBLES = Part(torch.uint8, 1, 2)
_GROUP_SCALES = {"weight_scale": Part(torch.float8_e4m3fn, 1, GROUP)}
_ONE_SCALE = Part(torch.float32)

UNQUANTIZED = Scheme("16-bit", "fp16", {"weight": Part(torch.float16, 1, 1)})
FP8_TENSOR = Scheme("per-tensor FP8", "fp8", _E4M3 | {"weight_scale": _ONE_SCALE})
FP8_CHANNEL = Scheme("channel FP8", "fp8", _E4M3 | {"weight_scale": Part(torch.float32, 1)})
FP8_BLOCK = Scheme(
    "block FP8", "fp8_block", _E4M3 | {"weight_scale": Part(torch.float32, BLOCK, BLOCK)}
)
NVFP4 = Scheme(
    "NVFP4",
    "nvfp4",
    {"weight_packed": _NIBBLES, **_GROUP_SCALES, "weight_global_scale": _ONE_SCALE},
    divides=True,
)
MODELOPT_NVFP4 = Scheme(
    "NVFP4", "nvfp4", {"weight": _NIBBLES, **_GROUP_SCALES, "weight_scale_2": _ONE_SCALE}
)


def _with_scale_inv(scheme: Scheme) -> Scheme:
    """As DeepSeek and Qwen name it. It multiplies all the same."""
    return scheme._replace(parts=_E4M3 | {"weight_scale_inv": scheme.parts["weight_scale"]})


OFFICIAL_FP8_BLOCK = _with_scale_inv(FP8_BLOCK)
_FP8 = FP8_TENSOR, FP8_CHANNEL, FP8_BLOCK
ALL = (*_FP8, *map(_with_scale_inv, _FP8), NVFP4, MODELOPT_NVFP4)
