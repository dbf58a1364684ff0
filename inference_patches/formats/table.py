"""The packed formats, which csrc/common/formats.h defines. Their names stand here for mypy."""

from typing import Literal, NamedTuple, get_args

from inference_patches.runtime import native

Format = Literal["fp16", "fp8", "fp8_block", "nvfp4", "int4", "int8"]
FORMATS: tuple[Format, ...] = get_args(Format)
INTEGER_FORMATS: dict[int, Format] = {4: "int4", 8: "int8"}  # by their bits


class Sizes(NamedTuple):
    code_bits: int
    scale_bytes: int  # of a row group's scales, for the inputs that share them; or 0
    zero_bytes: int  # of its zero points likewise
    group_size: int  # the inputs that share a scale, or 0 where each weight says


def sizes(format: str) -> Sizes:
    return Sizes(*native.bindings().formats[format])
