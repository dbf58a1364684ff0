"""The one copy of a weight that every linear kernel reads. See docs/design/linear.md."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn.functional import pad

from inference_patches.formats import words

GROUP = 16  # values along K that share an NVFP4 scale, and that a thread takes at once
QUAD = 4  # rows that a thread takes at once
BLOCK = 128  # rows and columns that share a scale of block FP8
QUAD_BYTES = {"fp16": 128, "fp8": 64, "fp8_block": 64, "nvfp4": 32}  # of codes, per quad and group
_BYTES_PER_STEP = 16 << 20  # bounds the temporaries of packing


class PackedWeight(NamedTuple):
    """weight[n, k] = code[n, k] * group scale[n, k // 16] * row_scales[n]."""

    format: str
    columns: int  # K, before padding to whole groups
    codes: torch.Tensor  # uint8, one line per quad
    group_scales: torch.Tensor | None  # uint8, one line per quad; NVFP4 and block FP8 only
    row_scales: torch.Tensor  # float32 [N]

    @property
    def rows(self) -> int:
        return self.row_scales.shape[0]

    @property
    def padded_columns(self) -> int:
        return self.columns + -self.columns % GROUP

    def tensors(self) -> list[torch.Tensor]:
        return [t for t in (self.codes, self.group_scales, self.row_scales) if t is not None]

    def row_range(self, start: int, stop: int) -> "PackedWeight":
        """A view of some rows, from a multiple of four: a chunk, or one of stacked experts."""
        if start % QUAD:
            raise ValueError(f"A range of packed rows starts at a multiple of {QUAD}, not {start}.")
        quads = slice(start // QUAD, -(-stop // QUAD))
        return self._replace(
            codes=self.codes[quads],
            group_scales=None if self.group_scales is None else self.group_scales[quads],
            row_scales=self.row_scales[start:stop],
        )


def _by_quads(
    matrix: torch.Tensor,
    padding: int,
    arrange: Callable[[torch.Tensor], torch.Tensor],
    in_place: bool = False,
) -> torch.Tensor:
    """Lay out [rows, bytes] as one line per quad; `arrange` takes [quads, 4, bytes + padding]."""
    rows, width = matrix.shape[0], matrix.shape[1] + padding
    if in_place and not padding and not rows % QUAD and matrix.is_contiguous():
        lines = matrix.view(-1, QUAD * width)
    else:
        lines = matrix.new_empty(-(-rows // QUAD), QUAD * width)
    step = max(1, _BYTES_PER_STEP // lines.shape[1])
    for out, part in zip(lines.split(step), matrix.split(step * QUAD), strict=True):
        padded = pad(part, (0, padding, 0, -len(part) % QUAD))
        out.copy_(arrange(padded.unflatten(0, (-1, QUAD))).flatten(1))
    return lines


def pack_fp16(weight: torch.Tensor, in_place: bool = False) -> PackedWeight:
    rows, columns = weight.shape
    padding = 2 * (-columns % GROUP)
    codes = _by_quads(weight.view(torch.uint8), padding, lambda quads: quads, in_place)
    return PackedWeight("fp16", columns, codes, None, weight.new_ones(rows, dtype=torch.float32))


def pack_fp8(codes: torch.Tensor, row_scales: torch.Tensor, in_place: bool) -> PackedWeight:
    """From E4M3 codes [N, K]."""
    columns = codes.shape[1]
    packed = _by_quads(
        codes.view(torch.uint8),
        -columns % GROUP,
        lambda quads: words.encode(quads, words.E4M3),
        in_place,
    )
    return PackedWeight("fp8", columns, packed, None, row_scales.float().contiguous())


def pack_fp8_block(codes: torch.Tensor, block_scales: torch.Tensor, in_place: bool) -> PackedWeight:
    """From E4M3 codes [N, K] and a scale for each quad and block, or group, of columns."""
    plain = pack_fp8(codes, torch.ones(len(codes), device=codes.device), in_place)
    scale_bytes = block_scales.to(torch.float32, copy=True).contiguous().view(torch.uint8)
    return plain._replace(format="fp8_block", group_scales=scale_bytes)


def pack_nvfp4(
    nibbles: torch.Tensor, group_scales: torch.Tensor, row_scales: torch.Tensor, in_place: bool
) -> PackedWeight:
    """From E2M1 codes [N, K / 2], even k in the low nibble, and E4M3 scales [N, K / 16]."""

    def arrange_codes(quads: torch.Tensor) -> torch.Tensor:
        codes = torch.stack((quads & 15, quads >> 4), dim=-1).flatten(-2)
        # [quad, pair of rows, group, row, 8 bytes]: one 16-byte load brings a group of two rows.
        encoded = words.encode(codes, words.E2M1)
        return encoded.view(len(quads), 2, 2, -1, GROUP // 2).transpose(2, 3)

    def arrange_scales(quads: torch.Tensor) -> torch.Tensor:
        return words.encode(quads.transpose(1, 2), words.E4M3)

    return PackedWeight(
        "nvfp4",
        2 * nibbles.shape[1],
        _by_quads(nibbles, 0, arrange_codes, in_place),
        _by_quads(group_scales.view(torch.uint8), 0, arrange_scales),
        row_scales.float().contiguous(),
    )


def _inputs_per_scale(weight: PackedWeight) -> int:
    """Of block FP8. Where a rank's share cuts a block, each of its groups repeats the scale."""
    scales = weight.group_scales
    by_group = scales is not None and scales.shape[-1:] == (4 * weight.padded_columns // GROUP,)
    return GROUP if by_group else BLOCK


def unpack(weight: PackedWeight) -> torch.Tensor:
    """The FP32 matrix [N, padded K]."""
    quads = len(weight.codes)
    if weight.format == "fp16":
        values = weight.codes.view(torch.float16).float()
    elif weight.group_scales is None:
        values = words.decode(weight.codes, words.E4M3)
    elif weight.format == "fp8_block":
        scales = weight.group_scales.view(torch.float32)
        scales = scales.repeat_interleave(_inputs_per_scale(weight), dim=1)
        values = words.decode(weight.codes, words.E4M3).view(quads, QUAD, -1)
        values = values * scales[:, None, : weight.padded_columns]
    else:
        by_pair = words.decode(weight.codes, words.E2M1).view(quads, 2, -1, 2, GROUP)
        scales = words.decode(weight.group_scales, words.E4M3).view(quads, -1, 2, 2, 1)
        values = (by_pair * scales.transpose(1, 2)).transpose(2, 3)
    return values.reshape(quads * QUAD, -1)[: weight.rows] * weight.row_scales[:, None]


def line_bytes(format: str, columns: int, inputs_per_scale: int = BLOCK) -> list[int]:
    """Of a quad's codes and, if the format has them, of its group scales."""
    groups = -(-columns // GROUP)
    scales = {"nvfp4": [groups * QUAD], "fp8_block": [4 * -(-columns // inputs_per_scale)]}
    return [groups * QUAD_BYTES[format], *scales.get(format, [])]


def layout_refusal(weight: PackedWeight) -> str | None:
    """Why these tensors are not a packed weight, or None if they are."""
    if weight.format not in QUAD_BYTES:
        return f"{weight.format} is not a packed format"
    if weight.row_scales.ndim != 1 or weight.row_scales.dtype != torch.float32:
        return "the row scales are not a float32 vector"
    if weight.rows < 1 or weight.columns < 1:
        return "the weight is empty"
    sizes = line_bytes(weight.format, weight.columns, _inputs_per_scale(weight))
    shapes = [(-(-weight.rows // QUAD), size) for size in sizes]
    tensors = weight.tensors()
    if [(t.shape, t.dtype) for t in tensors[:-1]] != [(shape, torch.uint8) for shape in shapes]:
        return f"the codes or group scales are not uint8 of shapes {shapes}"
    if not all(t.is_contiguous() and t.device == weight.codes.device for t in tensors):
        return "the weight's tensors are not contiguous and on one device"
    return None
