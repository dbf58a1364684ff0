"""Keeps the weights that the references unpack."""

import torch

from inference_patches.formats import packed

_UNPACKED_BYTES = 1 << 30


def keep() -> None:
    """Unpacking at every step would hold the chat demo to half a token a second."""
    unpack = packed.unpack
    # An entry holds its weight too, so that the address stays that weight's.
    kept: dict[tuple[int, int], tuple[packed.PackedWeight, torch.Tensor]] = {}

    def unpack_once(weight: packed.PackedWeight) -> torch.Tensor:
        key = weight.codes.data_ptr(), weight.rows
        if key in kept:
            return kept[key][1]
        matrix = unpack(weight).T.contiguous().T  # by columns, one token takes two fifths less
        if sum(other.nbytes for _, other in kept.values()) < _UNPACKED_BYTES:
            kept[key] = weight, matrix
        return matrix

    packed.unpack = unpack_once
