"""Integers with group scales, as each tool stores them. docs/checkpoints.md has the layouts."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

import torch
from typing_extensions import assert_never

from inference_patches.errors import CheckpointError
from inference_patches.formats import act_order, packed, table, words
from inference_patches.formats.packed import GROUP, PackedWeight
from inference_patches.formats.schemes import Part, Scheme, Shaped, Size

SHAPE = "weight_shape"  # holds N and K, in compressed-tensors
_USUAL_GROUPS = (128, 64, 32, 0)  # which the tensors alone may decide on
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # in a word, of eight rows in a row
_FP16_MAX = torch.finfo(torch.float16).max


class Packing(Enum):
    PACK_QUANTIZED = "pack-quantized"
    INT_QUANTIZED = "int-quantized"  # compressed-tensors too, with a signed byte for each code
    GPTQ = "GPTQ"  # which stores each zero point less one
    GPTQ_V2 = "GPTQ v2"
    AWQ = "AWQ"


class Names(NamedTuple):
    codes: str
    scales: str
    zeros: str
    order: str


_COMPRESSED_TENSORS = "weight_scale", "weight_zero_point", "weight_g_idx"
_NAMES = {
    Packing.PACK_QUANTIZED: Names("weight_packed", *_COMPRESSED_TENSORS),
    Packing.INT_QUANTIZED: Names("weight", *_COMPRESSED_TENSORS),
    **dict.fromkeys(
        (Packing.GPTQ, Packing.GPTQ_V2, Packing.AWQ), Names("qweight", "scales", "qzeros", "g_idx")
    ),
}


def _unpack(packed_words: torch.Tensor, bits: int) -> torch.Tensor:
    """A byte for each value of int32 words, along the last axis."""
    stored = packed_words.flatten().view(torch.uint8).view(len(packed_words), -1)
    return words.split_nibbles(stored) if bits == 4 else stored


def _from_awq(packed_words: torch.Tensor) -> torch.Tensor:
    return _unpack(packed_words, 4).unflatten(1, (-1, 8))[..., _AWQ_PLACES].flatten(1).T


def _unsigned(values: torch.Tensor, bits: int) -> torch.Tensor:
    return values.view(torch.uint8) + (1 << bits - 1)


@dataclass(frozen=True, kw_only=True)
class IntegerScheme(Scheme):
    """A rank holds unsigned codes along K, a scale a group, and a byte for each zero point."""

    packing: Packing
    bits: int
    group_size: int  # 0: by channel
    is_symmetric: bool
    has_act_order: bool  # as the config says. The order itself counts whatever it says.

    @property
    def names(self) -> Names:
        return _NAMES[self.packing]

    @property
    def middle(self) -> int:
        """The code of zero, where there are no zero points."""
        return 1 << self.bits - 1

    @property
    def is_transposed(self) -> bool:
        return self.packing not in (Packing.PACK_QUANTIZED, Packing.INT_QUANTIZED)

    @property
    def required(self) -> list[str]:
        codes, scales, zeros, order = self.names
        zero_points = [zeros] if self.is_transposed or not self.is_symmetric else []
        return [codes, scales, *zero_points, *([order] if self.has_act_order else [])]

    @property
    def tensor_names(self) -> list[str]:
        return [*self.names, SHAPE]

    def matrix_shape(self, stored: Mapping[str, Shaped]) -> Size:
        first, *_, last = [*(stored[self.names.codes].shape or [1])] * 2
        match self.packing:
            case Packing.PACK_QUANTIZED:
                return first, last * 32 // self.bits
            case Packing.INT_QUANTIZED:
                return first, last
            case Packing.GPTQ | Packing.GPTQ_V2:
                return last, first * 32 // self.bits
            case Packing.AWQ:
                return last * 32 // self.bits, first
            case _:
                assert_never(self.packing)

    def needed_dtype(self, name: str, dtype: torch.dtype) -> torch.dtype:
        if name == self.names.scales:
            return dtype if self.parts[name].takes(dtype) else torch.float16
        if name == self.names.codes:
            return torch.int8 if self.packing is Packing.INT_QUANTIZED else torch.int32
        if name == self.names.zeros:  # which compressed-tensors has not always packed
            return dtype if dtype == torch.int8 and not self.is_transposed else torch.int32
        return dtype if dtype == torch.int64 else torch.int32

    def needed_shape(self, name: str, tensor: Shaped, size: Size) -> list[int]:
        (rows, inputs), turn = size, -1 if self.is_transposed else 1
        groups = -(-inputs // self.group_size) if self.group_size else 1
        bits = 32 if tensor.dtype == torch.int8 else self.bits  # then each has its own element
        packed_rows, packed_inputs = (-(-count * bits // 32) for count in size)
        codes = [packed_rows, inputs] if self.packing is Packing.AWQ else [rows, packed_inputs]
        shapes = codes[::turn], [rows, groups][::turn], [packed_rows, groups][::turn], [inputs], [2]
        return shapes[self.tensor_names.index(name)]

    def size_bytes(self, stored: Mapping[str, Shaped], held: Scheme) -> int:
        assert isinstance(held, IntegerScheme)
        rows, inputs = self.matrix_shape(stored)
        size = packed.size_bytes(held.format, rows, inputs, held.group_size, not held.is_symmetric)
        return size + (4 * inputs if held.has_act_order else 0)

    def cut_at(self, inputs: int) -> "IntegerScheme":
        """A group that a rank's share cuts becomes smaller ones, which repeat its scale."""
        size = self.group_size and math.gcd(self.group_size, inputs)
        size &= -size  # the kernels' groups are powers of two
        return scheme(self.packing, self.bits, size, self.is_symmetric, self.has_act_order)

    def _codes(
        self, stored: torch.Tensor, held: "IntegerScheme", device: torch.device
    ) -> torch.Tensor:
        """The card transposes, which would take an old CPU minutes."""
        match self.packing:
            case Packing.PACK_QUANTIZED:
                codes = stored.contiguous().view(torch.uint8)
            case Packing.INT_QUANTIZED:
                return _unsigned(stored, self.bits)
            case Packing.GPTQ | Packing.GPTQ_V2:
                codes = stored.to(device).T.flatten().view(torch.uint8).view(stored.shape[1], -1)
            case Packing.AWQ:
                codes = words.join_nibbles(_from_awq(stored.to(device)))
            case _:
                assert_never(self.packing)
        if held.bits == self.bits:
            return codes
        widened = words.split_nibbles(codes.to(device))
        return widened + (held.middle - self.middle) if held.is_symmetric else widened

    def _zeros(self, stored: torch.Tensor) -> torch.Tensor:
        match self.packing:
            case Packing.PACK_QUANTIZED | Packing.INT_QUANTIZED:
                is_packed = stored.dtype == torch.int32
                return _unpack(stored.T, self.bits).T if is_packed else _unsigned(stored, self.bits)
            case Packing.GPTQ if not self.is_symmetric:
                # GPTQModel subtracts from whole words, so a zero point of 0 borrows from the next.
                ones = 0x11111111 if self.bits == 4 else 0x01010101
                return _unpack(stored + ones, self.bits).T
            case Packing.GPTQ | Packing.GPTQ_V2:
                return _unpack(stored, self.bits).T
            case Packing.AWQ:
                return _from_awq(stored)
            case _:
                assert_never(self.packing)

    def _check_zeros(self, tensor: str, zeros: torch.Tensor) -> None:
        least, most, middle = *map(int, zeros.aminmax()), self.middle
        # Symmetric GPTQ is published with the middle code as well as with one less.
        allowed = (middle,) if self.packing is Packing.AWQ else (middle - 1, middle)
        if self.is_symmetric and not (least == most and most in allowed):
            raise CheckpointError(
                f"{tensor} holds zero points from {least} to {most}, and config.json says that "
                f"all are {middle}. Download it again."
            )
        if most >> self.bits:
            raise CheckpointError(
                f"{tensor} holds a zero point that is no {self.bits}-bit code. Download it again."
            )

    def _check_scales(self, tensor: str, scales: torch.Tensor, is_expert: bool) -> None:
        largest = float(scales.abs().max())
        faults = {
            "holds NaN or infinity": not math.isfinite(largest),
            "holds a scale that takes a weight beyond FP16": largest * 2**self.bits > 2 * _FP16_MAX,
            "is all zeros": not (largest or is_expert),  # an expert may have died in training
        }
        if fault := next(filter(faults.get, faults), None):
            raise CheckpointError(f"{tensor} {fault}: download or quantise it again.")

    def read(
        self,
        module: str,
        name: str,
        tensor: torch.Tensor,
        size: Size,
        held: Scheme,
        device: torch.device,
    ) -> dict[str, torch.Tensor]:
        assert isinstance(held, IntegerScheme)
        (rows, inputs), (codes, scales, zeros, order) = size, self.names
        if name == codes:
            return {name: self._codes(tensor, held, device)}
        if name == order:
            places = act_order.places(f"{module}.{name}", tensor, self.group_size)
            return {} if places is None else {act_order.PLACES: places}
        if name == scales:
            values = tensor.to(device).T if self.is_transposed else tensor.to(device)
            self._check_scales(f"{module}.{name}", values, ".experts." in module)
            read = {name: values}
            if self.is_symmetric and not held.is_symmetric:
                read[zeros] = torch.full_like(values, self.middle, dtype=torch.uint8)
        elif name == zeros:
            values = self._zeros(tensor.to(device))[:rows]
            self._check_zeros(f"{module}.{name}", values)
            read = {} if self.is_symmetric else {name: values}
        else:
            return {}
        if held.group_size in (0, self.group_size):
            return read
        groups = torch.arange(0, inputs, held.group_size) // (self.group_size or inputs)
        return {name: values[:, groups.to(device)] for name, values in read.items()}

    def fill_dummy(self, spread: Mapping[str, torch.Tensor]) -> None:
        """vLLM's random bytes may be no zero points."""
        if not self.is_symmetric:
            spread[self.names.zeros].bitwise_and_(2 * self.middle - 1)

    def pack(self, spread: Mapping[str, torch.Tensor], in_place: bool = True) -> PackedWeight:
        codes, scales, zeros, _ = self.names
        places, size = spread.get(act_order.PLACES), self.group_size
        group_index = None if places is None else places // size
        return packed.pack_integers(
            self.bits, spread[codes], spread[scales], spread.get(zeros), size, group_index, in_place
        )

    def joined(self, other: Scheme) -> "IntegerScheme | None":
        if not (isinstance(other, IntegerScheme) and other.packing is self.packing):
            return None
        return scheme(
            self.packing,
            max(self.bits, other.bits),
            math.gcd(self.group_size, other.group_size),
            self.is_symmetric and other.is_symmetric,
            self.has_act_order or other.has_act_order,
        )


def is_readable(packing: Packing, bits: object, group_size: int) -> bool:
    sizes = (4,) if packing is Packing.AWQ else table.INTEGER_FORMATS
    return bits in sizes and group_size >= 0 and not group_size % GROUP


@functools.cache
def scheme(
    packing: Packing, bits: int, group_size: int, is_symmetric: bool, has_act_order: bool = False
) -> IntegerScheme:
    codes, scales, zeros, _ = _NAMES[packing]
    parts = {codes: Part(torch.uint8, 1, 8 // bits), scales: Part(torch.float32, 1, group_size)}
    if not is_symmetric:
        parts[zeros] = Part(torch.uint8, 1, group_size)
    grouping = f"in groups of {group_size}" if group_size else "by channel"
    return IntegerScheme(
        f"{packing.value} INT{bits} {grouping}{'' if is_symmetric else ' with zero points'}",
        table.INTEGER_FORMATS[bits],
        parts,
        packing=packing,
        bits=bits,
        group_size=group_size,
        is_symmetric=is_symmetric,
        has_act_order=has_act_order and group_size > 0,
    )


def packings(stored: Mapping[str, Shaped]) -> list[Packing]:
    """Those that the tensors' names and dtypes point to, which are none for other formats."""
    dtypes = {name: tensor.dtype for name, tensor in stored.items()}
    if dtypes.keys() & {"qweight", "qzeros"}:
        return [Packing.GPTQ, Packing.AWQ]
    if dtypes.get("weight") == torch.int8:
        return [Packing.INT_QUANTIZED]
    has_shape = SHAPE in dtypes and not dtypes.keys() & {"weight", "weight_global_scale"}
    is_packed = has_shape or dtypes.get("weight_packed") == torch.int32
    return [Packing.PACK_QUANTIZED] if is_packed else []


def _as_declared(declared: IntegerScheme, stored: Mapping[str, Shaped]) -> Iterator[IntegerScheme]:
    """In each packing that the tensors may have, with what only the config can tell."""
    for packing in sorted(packings(stored), key=lambda each: each is not declared.packing):
        names, is_symmetric = _NAMES[packing], declared.is_symmetric
        if names.zeros != "qzeros":
            is_symmetric = names.zeros not in stored and (is_symmetric or declared.is_transposed)
        elif (packing, declared.packing) == (Packing.GPTQ, Packing.GPTQ_V2):
            packing = declared.packing
        elif packing is not declared.packing:
            # Zero points of GPTQ are ambiguous, unless the load finds that they are all alike.
            is_symmetric = packing is Packing.GPTQ
        bits = {Packing.INT_QUANTIZED: 8, Packing.AWQ: 4}.get(packing, declared.bits)
        has_act_order = declared.has_act_order and names.order == declared.names.order
        yield scheme(packing, bits, declared.group_size, is_symmetric, has_act_order)


def candidates(
    stored: Mapping[str, Shaped], declared: Sequence[IntegerScheme], shape: list[int] | None
) -> list[Scheme]:
    """The schemes that fit, the declared ones first, or else the one that should have.

    `shape` is what weight_shape holds. Without it, 4 bits in groups of 128 look like 8 in 64.
    """
    usual = [scheme(Packing.PACK_QUANTIZED, 4, 128, is_symmetric=True)]
    likeliest = [each for hint in declared or usual for each in _as_declared(hint, stored)]
    others = [
        scheme(each.packing, bits, group_size, each.is_symmetric, each.has_act_order)
        for each in likeliest
        for bits in ([8] if each.packing is Packing.INT_QUANTIZED else [each.bits, 4, 8])
        for group_size in (each.group_size, *_USUAL_GROUPS)
        if is_readable(each.packing, bits, group_size)
    ]
    fitting = [each for each in dict.fromkeys(likeliest + others) if not each.misfit("", stored)]
    confirmed = [each for each in fitting if [*each.matrix_shape(stored)] == shape] or fitting
    if not confirmed:
        return [likeliest[0]]
    return [each for each in confirmed if each.bits == confirmed[0].bits]
