"""Codes placed in 32-bit words so that masks and shifts turn them into FP16 pairs.

Values 2i and 2i + 1 of a word take slot i of its low and its high half. csrc/common/row_groups.cuh
decodes the same layout.
"""

import functools
from dataclasses import dataclass

import torch

E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclass(frozen=True, eq=False)
class WordLayout:
    values: torch.Tensor  # of every code
    slots: tuple[tuple[int, int], ...]  # per slot: where a code's top bit is, and its lowest

    @property
    def low_bits(self) -> int:
        return 16 // len(self.slots) - 1


def _floats(values: object) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.float32, device="cpu")


_BYTES = _floats(range(256))
E4M3 = WordLayout(_BYTES.byte().view(torch.float8_e4m3fn).float(), ((15, 7), (14, 0)))
E2M1 = WordLayout(
    _floats([sign * magnitude for sign in (1, -1) for magnitude in E2M1_MAGNITUDES]),
    ((15, 9), (12, 6), (14, 3), (13, 0)),
)
UNSIGNED = {  # by their bits
    4: WordLayout(_BYTES[:16], ((3, 0), (7, 4), (11, 8), (15, 12))),
    8: WordLayout(_BYTES, ((7, 0), (15, 8))),
}


def encode(codes: torch.Tensor, layout: WordLayout) -> torch.Tensor:
    """The bytes of the words that hold `codes`, one uint8 code per value along the last axis."""
    by_slot = codes.unflatten(-1, (-1, len(layout.slots), 2))
    halves = torch.zeros_like(by_slot[..., 0, :], dtype=torch.int16)
    for slot, (top_at, lowest_at) in enumerate(layout.slots):
        code = by_slot[..., slot, :].to(torch.int16)
        halves |= (code >> layout.low_bits) << top_at
        halves |= (code & ((1 << layout.low_bits) - 1)) << lowest_at
    return halves.flatten(-2).contiguous().view(torch.uint8)


@functools.cache
def _values_of_every_half(layout: WordLayout, device: torch.device) -> torch.Tensor:
    half, top = torch.arange(1 << 16, device=device), 1 << layout.low_bits
    codes = [(half >> top_at & 1) * top + (half >> at) % top for top_at, at in layout.slots]
    return layout.values.to(device)[torch.stack(codes, dim=-1)]


def decode(word_bytes: torch.Tensor, layout: WordLayout) -> torch.Tensor:
    """The FP32 values in words, along the last axis."""
    halves = word_bytes.view(torch.uint16).int()
    values = torch.embedding(_values_of_every_half(layout, word_bytes.device), halves)
    return values.unflatten(-2, (-1, 2)).transpose(-1, -2).flatten(-3)


def split_nibbles(pairs: torch.Tensor) -> torch.Tensor:
    """One value a byte along the last axis, the low nibble first."""
    return torch.stack((pairs & 15, pairs >> 4), dim=-1).flatten(-2)


def join_nibbles(values: torch.Tensor) -> torch.Tensor:
    return values[..., 0::2] | values[..., 1::2] << 4
