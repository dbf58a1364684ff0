"""The ways in which published checkpoints store a quantised linear."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from inference_patches.errors import CheckpointError
from inference_patches.formats import stored_linear
from inference_patches.formats.packed import BLOCK, GROUP, PackedWeight

# Activations stay FP16, so their scales are read by nobody.
ACTIVATION_SCALES = ("input_scale", "input_global_scale")


class Part(NamedTuple):
    """One tensor. An element of it covers this many rows and inputs; 0 stands for all."""

    dtype: torch.dtype
    rows: int = 0
    inputs: int = 0

    def shape(self, rows: int, inputs: int) -> list[int]:
        return [-(-rows // (self.rows or rows)), -(-inputs // (self.inputs or inputs))]


class Scheme(NamedTuple):
    name: str
    format: str  # once packed
    parts: dict[str, Part]  # by the last word of the tensor's name, the codes first

    @property
    def input_granule(self) -> int:
        """Ranks can split the inputs only at multiples of this."""
        return max(part.inputs for part in self.parts.values())

    def matrix_shape(self, shapes: Mapping[str, Sequence[int]]) -> tuple[int, int]:
        name, codes = next(iter(self.parts.items()))
        return shapes[name][0], shapes[name][-1] * codes.inputs

    def check(self, module: str, shapes: Mapping[str, Sequence[int]]) -> None:
        """Given the shapes of all the module's tensors."""
        for name in self.parts:
            if name not in shapes:
                raise CheckpointError(
                    f"The checkpoint has no {module}.{name}, although quantization_config "
                    f"declares that layer {self.name}."
                )
        for name, part in self.parts.items():
            expected = part.shape(*self.matrix_shape(shapes))
            if [n for n in shapes[name] if n != 1] != [n for n in expected if n != 1]:
                raise CheckpointError(
                    f"{module}.{name} has shape {list(shapes[name])}, and {self.name}, which "
                    f"quantization_config declares, needs {expected}."
                )

    def check_dtype(self, module: str, name: str, dtype: torch.dtype | str) -> None:
        """A copy would convert without a word, and turn weights into wrong codes."""
        expected = self.parts[name].dtype
        if expected.itemsize == 1 and dtype != expected:
            raise CheckpointError(
                f"{module}.{name} is {dtype}, and {self.name}, which quantization_config "
                f"declares, needs {expected}."
            )

    def pack(self, stored: stored_linear.Stored) -> PackedWeight:
        """Takes over the codes' memory."""
        if self.format == "fp8_block":  # its scales go by two names
            codes, scales = (stored[name] for name in self.parts)
            stored = {"weight": codes, "weight_scale_inv": scales}
        return stored_linear.pack(stored, in_place=True)


_E4M3 = {"weight": Part(torch.float8_e4m3fn, 1, 1)}
_NIBBLES = Part(torch.uint8, 1, 2)
_GROUP_SCALES = {"weight_scale": Part(torch.float8_e4m3fn, 1, GROUP)}
_BLOCK_SCALES = Part(torch.float32, BLOCK, BLOCK)
_ONE_SCALE = Part(torch.float32)

FP8_CHANNEL = Scheme("channel FP8", "fp8", _E4M3 | {"weight_scale": Part(torch.float32, 1)})
FP8_TENSOR = Scheme("per-tensor FP8", "fp8", _E4M3 | {"weight_scale": _ONE_SCALE})
FP8_BLOCK = Scheme("block FP8", "fp8_block", _E4M3 | {"weight_scale": _BLOCK_SCALES})
OFFICIAL_FP8_BLOCK = FP8_BLOCK._replace(parts=_E4M3 | {"weight_scale_inv": _BLOCK_SCALES})
NVFP4 = Scheme(
    "NVFP4",
    "nvfp4",
    {"weight_packed": _NIBBLES, **_GROUP_SCALES, "weight_global_scale": _ONE_SCALE},
)
MODELOPT_NVFP4 = NVFP4._replace(
    parts={"weight": _NIBBLES, **_GROUP_SCALES, "weight_scale_2": _ONE_SCALE}
)
