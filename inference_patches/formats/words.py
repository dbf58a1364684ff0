"""Small floats placed in 32-bit words so that masks and shifts turn them into FP16 pairs.

Values 2i and 2i + 1 of a word take slot i of its low and its high half. csrc/common/quads.cuh
decodes the same layout.
"""

import functools
from dataclasses import dataclass

import torch

E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclass(frozen=True)
class WordLayout:
    magnitude_bits: int
    slots: tuple[tuple[int, int], ...]  # per slot: the sign's bit, the magnitude's lowest bit


E4M3 = WordLayout(magnitude_bits=7, slots=((15, 7), (14, 0)))
E2M1 = WordLayout(magnitude_bits=3, slots=((15, 9), (12, 6), (14, 3), (13, 0)))


def encode(codes: torch.Tensor, layout: WordLayout) -> torch.Tensor:
    """The bytes of the words that hold `codes`, one uint8 code per value along the last axis."""
    by_slot = codes.unflatten(-1, (-1, len(layout.slots), 2))
    halves = torch.zeros_like(by_slot[..., 0, :], dtype=torch.int16)
    for slot, (sign_at, magnitude_at) in enumerate(layout.slots):
        code = by_slot[..., slot, :].to(torch.int16)
        halves |= (code >> layout.magnitude_bits) << sign_at
        halves |= (code & ((1 << layout.magnitude_bits) - 1)) << magnitude_at
    return halves.flatten(-2).contiguous().view(torch.uint8)


@functools.cache
def _values_of_every_half(layout: WordLayout, device: torch.device) -> torch.Tensor:
    if layout == E2M1:
        magnitudes = torch.tensor(E2M1_MAGNITUDES, dtype=torch.float32, device=device)
    else:
        codes = torch.arange(128, dtype=torch.uint8, device=device)
        magnitudes = codes.view(torch.float8_e4m3fn).float()
    half = torch.arange(1 << 16, device=device)
    slots = [
        magnitudes[(half >> magnitude_at) % len(magnitudes)] * (1 - 2 * (half >> sign_at & 1))
        for sign_at, magnitude_at in layout.slots
    ]
    return torch.stack(slots, dim=-1)


def decode(word_bytes: torch.Tensor, layout: WordLayout) -> torch.Tensor:
    """The FP32 values in words, along the last axis."""
    halves = word_bytes.view(torch.uint16).int()
    values = torch.embedding(_values_of_every_half(layout, word_bytes.device), halves)
    return values.unflatten(-2, (-1, 2)).transpose(-1, -2).flatten(-3)
