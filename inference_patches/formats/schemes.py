"""The ways in which published checkpoints store a quantised linear."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import torch
from typing_extensions import assert_never

from inference_patches.errors import CheckpointError
from inference_patches.formats import packed
from inference_patches.formats.packed import BLOCK, GROUP, PackedWeight
from inference_patches.formats.table import Format

# Activations stay FP16, so their scales are read by nobody.
ACTIVATION_SCALES = ("input_scale", "input_global_scale", "input_zero_point")

Size = tuple[int, int]  # a matrix's rows and inputs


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


@dataclass(frozen=True)
class Scheme:
    """One of the small floats, whose tensors a rank holds as they are stored until it packs."""

    name: str
    format: Format  # once packed
    # What a rank holds, by the last word of the tensor's name, the codes first.
    parts: dict[str, Part] = field(hash=False)
    divides: bool = False  # by its last scale, where the others multiply

    @property
    def required(self) -> list[str]:
        """The tensors that a checkpoint must have."""
        return list(self.parts)

    @property
    def tensor_names(self) -> list[str]:
        """Those that it may have."""
        return self.required

    @property
    def input_granule(self) -> int:
        """Ranks can split the inputs only at multiples of this."""
        return min(GROUP, max(part.inputs for part in self.parts.values()))

    def matrix_shape(self, stored: Mapping[str, Shaped]) -> Size:
        name, codes = next(iter(self.parts.items()))
        shape = stored[name].shape or [1]
        return shape[0], shape[-1] * codes.inputs

    def needed_dtype(self, name: str, dtype: torch.dtype) -> torch.dtype:
        """The tensor's own, if it will do."""
        return dtype if self.parts[name].takes(dtype) else self.parts[name].dtype

    def needed_shape(self, name: str, tensor: Shaped, size: Size) -> list[int]:
        """The tensor's own, if it will do."""
        part = self.parts[name]
        return list(tensor.shape) if part.fits(tensor.shape, *size) else part.shape(*size)

    def _tensor_misfit(self, name: str, tensor: Shaped, size: Size | None) -> str | None:
        if name not in self.tensor_names:
            return f"has no place in {self.name}"
        if (dtype := self.needed_dtype(name, tensor.dtype)) != tensor.dtype:
            return f"is {tensor.dtype}, and {self.name} needs {dtype}"
        if size and (shape := self.needed_shape(name, tensor, size)) != list(tensor.shape):
            return f"has shape {list(tensor.shape)}, and {self.name} needs {shape}"
        return None

    def misfit(self, module: str, stored: Mapping[str, Shaped]) -> str | None:
        """Why the module's tensors are not in this scheme, or None if they are."""
        if missing := [name for name in self.required if name not in stored]:
            return f"The checkpoint has no {module}.{missing[0]}, which {self.name} needs"
        size = self.matrix_shape(stored)
        for name in self.tensor_names:
            if name in stored and (reason := self._tensor_misfit(name, stored[name], size)):
                return f"{module}.{name} {reason}"
        return None

    def check(self, module: str, stored: Mapping[str, Shaped]) -> None:
        if reason := self.misfit(module, stored):
            raise CheckpointError(f"{reason}. Download it again.")

    def check_tensor(self, module: str, name: str, tensor: Shaped, size: Size | None) -> None:
        if reason := self._tensor_misfit(name, tensor, size):
            raise CheckpointError(f"{module}.{name} {reason}. Download it again.")

    def size_bytes(self, stored: Mapping[str, Shaped], held: "Scheme") -> int:
        """Of the module, once it is packed in a layer of the `held` scheme."""
        return packed.size_bytes(held.format, *self.matrix_shape(stored))

    def joined(self, other: "Scheme") -> "Scheme | None":
        """One that holds matrices of both schemes with no loss, if any does."""
        return self if other == self else None

    def cut_at(self, inputs: int) -> "Scheme":
        """As a rank holds it that has so many of the inputs, or 0 for all of them.

        If they end inside a block, each group repeats the block's scale.
        """
        if self.format != "fp8_block" or not inputs % BLOCK:
            return self
        _, scales = self.parts
        return replace(self, parts=_E4M3 | {scales: self.parts[scales]._replace(inputs=GROUP)})

    def spread(self, name: str, tensor: torch.Tensor, rows: int, inputs: int) -> torch.Tensor:
        """A stored part as a matrix with a line for each row, or one line for all of them."""
        part, lines = self.parts[name], tensor.reshape(len(tensor) if tensor.ndim else 1, -1)
        if part.rows > 1:
            lines = lines.repeat_interleave(part.rows, dim=0)[:rows]
            lines = lines.repeat_interleave(BLOCK // part.inputs, dim=1)
            return lines[:, : part.shape(rows, inputs)[1]]
        return lines

    def read(
        self,
        module: str,
        name: str,
        tensor: torch.Tensor,
        size: Size,
        held: "Scheme",
        device: torch.device,
    ) -> dict[str, torch.Tensor]:
        """A stored tensor as parts of the `held` scheme, each as `spread` gives it.

        `device` is where they will go, and may do the work.
        """
        return {name: held.spread(name, tensor, *size)}

    def fill_dummy(self, spread: Mapping[str, torch.Tensor]) -> None:
        """vLLM's own dummy value for a divisor would make the weights overflow."""
        if self.divides:
            spread[list(self.parts)[-1]].fill_(2.0**17)

    def pack(self, spread: Mapping[str, torch.Tensor], in_place: bool = True) -> PackedWeight:
        """`in_place` overwrites the codes: a second LM head would not fit a full card."""
        codes, *scales = (spread[name] for name in self.parts)
        if self.format == "fp16":
            return packed.pack_fp16(codes, in_place)
        if self.format == "fp8_block":
            return packed.pack_fp8_block(codes, scales[0][:: packed.ROW_GROUP], in_place)
        row_scales = scales[-1].float().flatten().expand(len(codes))
        match self.format:
            case "fp8":
                return packed.pack_fp8(codes, row_scales, in_place)
            case "nvfp4":
                row_scales = 1 / row_scales if self.divides else row_scales
                return packed.pack_nvfp4(codes, scales[0], row_scales, in_place)
            case "int4" | "int8":
                raise TypeError("Integers have a class of their own.")
            case _:
                assert_never(self.format)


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
    return replace(scheme, parts=_E4M3 | {"weight_scale_inv": scheme.parts["weight_scale"]})


OFFICIAL_FP8_BLOCK = _with_scale_inv(FP8_BLOCK)
_FP8 = FP8_TENSOR, FP8_CHANNEL, FP8_BLOCK
ALL = (*_FP8, *map(_with_scale_inv, _FP8), NVFP4, MODELOPT_NVFP4)
