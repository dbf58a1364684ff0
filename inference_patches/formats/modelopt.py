"""One NVFP4 linear's tensors as ModelOpt stores them. Its FP8 is compressed-tensors' own."""

from inference_patches.formats import packed
from inference_patches.formats.compressed_tensors import Stored


def pack_nvfp4(stored: Stored) -> packed.PackedWeight:
    """Here the global scale multiplies. It may be one number or one per row."""
    nibbles = stored["weight"]
    multipliers = stored["weight_scale_2"].float().flatten().expand(len(nibbles))
    return packed.pack_nvfp4(nibbles, stored["weight_scale"], multipliers)
