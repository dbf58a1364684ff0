"""The one copy of a weight that every linear kernel reads. See docs/design/linear.md."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch.nn.functional import pad
from typing_extensions import assert_never

from inference_patches.formats import table, words
from inference_patches.formats.table import Format

GROUP = 16  # values along K that share an NVFP4 scale, and that a thread takes at once
ROW_GROUP = 4  # rows that a thread takes at once
BLOCK = 128  # rows and columns that share a scale of block FP8
TENSOR_FIELDS = "codes", "group_scales", "row_scales", "zeros", "order"
_LINE_FIELDS = "codes", "group_scales", "zeros"  # uint8, with a line for each row group
_BYTES_PER_STEP = 16 << 20  # bounds the temporaries of packing
_VALUES_AT_ONCE = 1 << 24  # that are unpacked. Rounding them again takes about 40 bytes each.
_FP16_MAX = torch.finfo(torch.float16).max


class PackedWeight(NamedTuple):
    """weight[n, order[k]] = (code[n, k] - zero) * scale * row_scales[n].

    The zero point and the scale are those of the group [n, k // group_size].
    """

    format: Format
    columns: int  # K, before padding to whole groups
    codes: torch.Tensor
    group_scales: torch.Tensor | None
    row_scales: torch.Tensor  # float32 [N]
    group_size: int = 0  # a power of two, if there are group scales
    zeros: torch.Tensor | None = None  # of integers, unless all are the middle code
    order: torch.Tensor | None = None  # act-order: int32 [1 or stacked experts, K]

    @property
    def rows(self) -> int:
        return self.row_scales.shape[0]

    @property
    def padded_columns(self) -> int:
        return self.columns + -self.columns % GROUP

    def tensors(self) -> list[torch.Tensor]:
        return [t for name in TENSOR_FIELDS if (t := getattr(self, name)) is not None]

    def row_range(self, start: int, stop: int) -> "PackedWeight":
        """A view of some rows, from a multiple of four: a chunk, or one of stacked experts."""
        if start % ROW_GROUP:
            raise ValueError(f"Packed rows are cut at multiples of {ROW_GROUP}, not at {start}.")

        def cut(tensor: torch.Tensor | None, rows_a_line: int) -> torch.Tensor | None:
            lines = slice(start // rows_a_line, -(-stop // rows_a_line))
            return None if tensor is None else tensor[lines]

        return self._replace(
            codes=self.codes[start // ROW_GROUP : -(-stop // ROW_GROUP)],
            group_scales=cut(self.group_scales, ROW_GROUP),
            row_scales=self.row_scales[start:stop],
            zeros=cut(self.zeros, ROW_GROUP),
            order=None if self.order is None else cut(self.order, self.rows // len(self.order)),
        )


def _by_row_groups(
    matrix: torch.Tensor,
    padding: int,
    arrange: Callable[[torch.Tensor], torch.Tensor],
    in_place: bool = False,
) -> torch.Tensor:
    """A line for each row group of [rows, bytes]. `arrange` takes [lines, 4, bytes + padding]."""
    rows, width = matrix.shape[0], matrix.shape[1] + padding
    if in_place and not padding and not rows % ROW_GROUP and matrix.is_contiguous():
        lines = matrix.view(-1, ROW_GROUP * width)
    else:
        lines = matrix.new_empty(-(-rows // ROW_GROUP), ROW_GROUP * width)
    step = max(1, _BYTES_PER_STEP // lines.shape[1])
    for out, part in zip(lines.split(step), matrix.split(step * ROW_GROUP), strict=True):
        padded = pad(part, (0, padding, 0, -len(part) % ROW_GROUP))
        out.copy_(arrange(padded.unflatten(0, (-1, ROW_GROUP))).flatten(1))
    return lines


def _pack_codes(codes: torch.Tensor, layout: words.WordLayout, in_place: bool) -> torch.Tensor:
    """From a code a byte, or two."""
    if layout.low_bits == 7:
        padding = -codes.shape[1] % GROUP
        return _by_row_groups(codes, padding, lambda rows: words.encode(rows, layout), in_place)

    def arrange(rows: torch.Tensor) -> torch.Tensor:
        # [line, pair of rows, group, row, 8 bytes]: one 16-byte load brings a group of two rows.
        encoded = words.encode(words.split_nibbles(rows), layout)
        return encoded.view(len(rows), 2, 2, -1, GROUP // 2).transpose(2, 3)

    return _by_row_groups(codes, -codes.shape[1] % (GROUP // 2), arrange, in_place)


def _rows_together(rows: torch.Tensor) -> torch.Tensor:
    return rows.transpose(1, 2)


def pack_fp16(weight: torch.Tensor, in_place: bool = False) -> PackedWeight:
    rows, columns = weight.shape
    padding = 2 * (-columns % GROUP)
    codes = _by_row_groups(weight.view(torch.uint8), padding, lambda rows: rows, in_place)
    return PackedWeight("fp16", columns, codes, None, weight.new_ones(rows, dtype=torch.float32))


def pack_fp8(codes: torch.Tensor, row_scales: torch.Tensor, in_place: bool) -> PackedWeight:
    """From E4M3 codes [N, K]."""
    packed = _pack_codes(codes.view(torch.uint8), words.E4M3, in_place)
    return PackedWeight("fp8", codes.shape[1], packed, None, row_scales.float().contiguous())


def pack_fp8_block(codes: torch.Tensor, block_scales: torch.Tensor, in_place: bool) -> PackedWeight:
    """From E4M3 codes [N, K] and a scale for each row group and block, or group, of columns."""
    plain = pack_fp8(codes, torch.ones(len(codes), device=codes.device), in_place)
    scale_bytes = block_scales.to(torch.float32, copy=True).contiguous().view(torch.uint8)
    # Where a rank's share cuts a block, each of its groups repeats the scale.
    group_size = GROUP if block_scales.shape[1] == plain.padded_columns // GROUP else BLOCK
    return plain._replace(format="fp8_block", group_scales=scale_bytes, group_size=group_size)


def pack_nvfp4(
    nibbles: torch.Tensor, group_scales: torch.Tensor, row_scales: torch.Tensor, in_place: bool
) -> PackedWeight:
    """From E2M1 codes [N, K / 2], even k in the low nibble, and E4M3 scales [N, K / 16]."""
    scales = _by_row_groups(
        group_scales.view(torch.uint8),
        0,
        lambda rows: words.encode(_rows_together(rows), words.E4M3),
    )
    codes = _pack_codes(nibbles, words.E2M1, in_place)
    row_scales = row_scales.float().contiguous()
    return PackedWeight("nvfp4", 2 * nibbles.shape[1], codes, scales, row_scales, GROUP)


def _is_group_size(size: int) -> bool:
    return size >= GROUP and size.bit_count() == 1


def _factor_scales(scales: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """As FP16 group scales times an FP32 row scale, which is exact for 16-bit scales.

    The row scale is a power of two that takes a row's largest scale to FP16's highest binade.
    """
    scales = scales.float()
    if scales.shape[1] == 1:
        return torch.ones_like(scales, dtype=torch.float16), scales.flatten().clone()
    peaks = scales.abs().amax(dim=1, keepdim=True).clamp(min=2.0**-111)  # keeps the quotient normal
    row_scales = peaks / peaks.frexp().mantissa / 2**16
    return (scales / row_scales).clamp_(-_FP16_MAX, _FP16_MAX).half(), row_scales.flatten()


def _column_order(group_index: torch.Tensor, columns: int, group_size: int) -> torch.Tensor | None:
    """That puts each group's columns side by side, or None if they are."""
    groups, order = torch.atleast_2d(group_index).sort(stable=True)
    places = torch.arange(columns, device=order.device)
    if groups.shape[1:] != (columns,) or (groups != places // group_size).any():
        raise ValueError(f"g_idx does not put {columns} inputs in groups of {group_size}")
    return None if (order == places).all() else order.int()


def _reorder_columns(codes: torch.Tensor, bits: int, order: torch.Tensor) -> None:
    step = max(1, _BYTES_PER_STEP // codes.shape[1])
    for matrix, columns in zip(codes.chunk(len(order)), order, strict=True):
        for rows in matrix.split(step):
            if bits == 4:
                rows.copy_(words.join_nibbles(words.split_nibbles(rows)[:, columns]))
            else:
                rows.copy_(rows[:, columns])


def pack_integers(
    bits: int,
    codes: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor | None,
    group_size: int,
    group_index: torch.Tensor | None = None,
    in_place: bool = False,
) -> PackedWeight:
    """weight = (code - zero) * scale, from unsigned codes in uint8 [N, K * bits / 8].

    Even k is in the low nibble. Scales and uint8 zero points are [N, groups], and a `group_size`
    of 0 stands for all of K. `group_index` is act-order's g_idx, or a row of it for each expert.
    """
    if bits not in table.INTEGER_FORMATS or codes.dtype != torch.uint8 or codes.ndim != 2:
        raise ValueError("the codes are not a uint8 matrix of 4-bit or 8-bit integers")
    rows, columns = len(codes), codes.shape[1] * 8 // bits
    group_size = group_size or max(GROUP, 1 << (columns - 1).bit_length())
    if not _is_group_size(group_size):
        raise ValueError(f"the group size is {group_size}, not a power of two from {GROUP} up")
    shape = rows, -(-columns // group_size)
    if scales.shape != shape:
        raise ValueError(f"the scales have shape {list(scales.shape)}, not {list(shape)}")
    if zeros is not None:
        if (zeros.shape, zeros.dtype) != (shape, torch.uint8):
            raise ValueError(f"the zero points are not uint8 of shape {list(shape)}")
        if (largest := int(zeros.max())) >> bits:
            raise ValueError(f"a zero point is {largest}, which is no {bits}-bit code")
        if (zeros == 1 << bits - 1).all():
            zeros = None
        else:
            zeros = _by_row_groups(zeros, 0, _rows_together)
            zeros = words.join_nibbles(zeros) if bits == 4 else zeros
    order = None if group_index is None else _column_order(group_index, columns, group_size)
    if order is not None:
        if rows % len(order):
            raise ValueError(f"g_idx is of {len(order)} experts, which {rows} rows are not")
        order, codes, in_place = order.to(codes.device), codes if in_place else codes.clone(), True
        _reorder_columns(codes, bits, order)
    group_scales, row_scales = _factor_scales(scales)
    return PackedWeight(
        table.INTEGER_FORMATS[bits],
        columns,
        _pack_codes(codes, words.UNSIGNED[bits], in_place),
        _by_row_groups(group_scales, 0, _rows_together).view(torch.uint8),
        row_scales,
        group_size,
        zeros,
        order,
    )


def concatenate(weights: Sequence[PackedWeight]) -> PackedWeight:
    """Along N. Weights with an order of their own must be as many rows each, as experts are."""

    def layout(weight: PackedWeight) -> tuple[object, ...]:
        rows_an_order = None if weight.order is None else weight.rows // len(weight.order)
        return weight.format, weight.columns, weight.group_size, weight.zeros is None, rows_an_order

    if len(set(map(layout, weights))) != 1 or any(w.rows % ROW_GROUP for w in weights[:-1]):
        raise ValueError("Only weights of one layout, in whole row groups, can be concatenated.")
    names = [name for name in TENSOR_FIELDS if getattr(weights[0], name) is not None]
    joined = {name: torch.cat([getattr(weight, name) for weight in weights]) for name in names}
    return weights[0]._replace(**joined)  # type: ignore[arg-type]


def _decode_codes(weight: PackedWeight, layout: words.WordLayout) -> torch.Tensor:
    """[line, row, group, 16]."""
    values, lines = words.decode(weight.codes, layout), len(weight.codes)
    if layout.low_bits == 3:
        values = values.view(lines, 2, -1, 2, GROUP).transpose(2, 3)
    return values.reshape(lines, ROW_GROUP, -1, GROUP)


def _decode(weight: PackedWeight) -> torch.Tensor:
    """Row by row, short of the row scales."""

    def spread(per_group: torch.Tensor, rows: int = ROW_GROUP) -> torch.Tensor:
        by_row = per_group.view(len(per_group), -1, rows).transpose(1, 2)
        by_group = by_row.repeat_interleave(weight.group_size // GROUP, dim=2)
        return by_group[..., : weight.padded_columns // GROUP, None]

    scales = weight.codes[:0] if weight.group_scales is None else weight.group_scales
    match weight.format:
        case "fp16":
            return weight.codes.view(torch.float16).float()
        case "fp8":
            return _decode_codes(weight, words.E4M3)
        case "fp8_block":
            return _decode_codes(weight, words.E4M3) * spread(scales.view(torch.float32), rows=1)
        case "nvfp4":
            return _decode_codes(weight, words.E2M1) * spread(words.decode(scales, words.E4M3))
        case "int4" | "int8":
            bits = table.sizes(weight.format).code_bits
            values = _decode_codes(weight, words.UNSIGNED[bits])
            if weight.zeros is None:
                values -= 1 << bits - 1
            else:
                values -= spread(words.split_nibbles(weight.zeros) if bits == 4 else weight.zeros)
            return values * spread(scales.view(torch.float16))
        case _:
            assert_never(weight.format)


def unpack(weight: PackedWeight) -> torch.Tensor:
    """The FP32 matrix [N, padded K], with its columns in the input's order."""
    matrix = _decode(weight).reshape(-1, weight.padded_columns)[: weight.rows]
    matrix = matrix * weight.row_scales[:, None]
    if weight.order is not None:
        for rows, columns in zip(matrix.chunk(len(weight.order)), weight.order, strict=True):
            rows[:, columns] = rows[:, : weight.columns].clone()
    return matrix


def row_ranges(weight: PackedWeight) -> Iterator[torch.Tensor]:
    """The FP32 matrix [N, K], some rows at a time."""
    step = ROW_GROUP * max(1, _VALUES_AT_ONCE // (ROW_GROUP * weight.columns))
    for start in range(0, weight.rows, step):
        yield unpack(weight.row_range(start, start + step))[:, : weight.columns]


def _line_bytes(format: str, columns: int, group_size: int, has_zeros: bool) -> list[int]:
    """Of a row group's codes, group scales and zero points. 0 stands for no such tensor."""
    sizes = table.sizes(format)
    code_bytes = (columns + -columns % GROUP) * ROW_GROUP * sizes.code_bits // 8
    scales = -(-columns // (sizes.group_size or group_size or columns))
    return [code_bytes, scales * sizes.scale_bytes, scales * sizes.zero_bytes if has_zeros else 0]


def size_bytes(
    format: str, rows: int, columns: int, group_size: int = BLOCK, has_zeros: bool = False
) -> int:
    """Of a packed weight. The last two arguments count where the format leaves them open."""
    return rows * sum(_line_bytes(format, columns, group_size, has_zeros)) // ROW_GROUP + 4 * rows


def layout_refusal(weight: PackedWeight) -> str | None:
    """Why these tensors are not a packed weight, or None if they are."""
    if weight.format not in table.FORMATS:
        return f"{weight.format} is not a packed format"
    if weight.row_scales.ndim != 1 or weight.row_scales.dtype != torch.float32:
        return "the row scales are not a float32 vector"
    if weight.rows < 1 or weight.columns < 1:
        return "the weight is empty"
    sizes, group_size = table.sizes(weight.format), weight.group_size
    if sizes.scale_bytes and not (
        _is_group_size(group_size) and sizes.group_size in (0, group_size)
    ):
        return f"{weight.format} has no groups of {group_size}"
    widths = _line_bytes(weight.format, weight.columns, group_size, weight.zeros is not None)
    shapes = [(-(-weight.rows // ROW_GROUP), width) if width else None for width in widths]
    for name, shape in zip(_LINE_FIELDS, shapes, strict=True):
        tensor = getattr(weight, name)
        if (None if tensor is None else (tensor.shape, tensor.dtype)) != (
            shape and (shape, torch.uint8)
        ):
            return f"the codes, group scales and zero points are not uint8 of shapes {shapes}"
    if (order := weight.order) is not None and not (
        (order.dtype, order.shape[1:]) == (torch.int32, (weight.columns,))
        and weight.rows % max(1, len(order)) == 0
    ):
        return f"the order is not int32, with {weight.columns} columns for each matrix"
    if not all(t.is_contiguous() and t.device == weight.codes.device for t in weight.tensors()):
        return "the weight's tensors are not contiguous and on one device"
    return None
