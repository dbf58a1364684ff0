"""The packed formats. A new one is a row here and in csrc/common/formats.h, and a decoder."""

from typing import Literal, NamedTuple, get_args

Format = Literal["fp16", "fp8", "fp8_block", "nvfp4", "int4", "int8"]
FORMATS: tuple[Format, ...] = get_args(Format)
INTEGER_FORMATS: dict[int, Format] = {4: "int4", 8: "int8"}  # by their bits


class Sizes(NamedTuple):
    code_bits: int
    scale_bytes: int  # of a row group's scales, for the inputs that share them; or 0
    zero_bytes: int  # of its zero points likewise
    group_size: int  # the inputs that share a scale, or 0 where each weight says


_SIZES = {
    "fp16": Sizes(16, 0, 0, 0),
    "fp8": Sizes(8, 0, 0, 0),
    "fp8_block": Sizes(8, 4, 0, 0),
    "nvfp4": Sizes(4, 4, 0, 16),
    "int4": Sizes(4, 8, 2, 0),
    "int8": Sizes(8, 8, 4, 0),
}


def sizes(format: str) -> Sizes:
    return _SIZES[format]
