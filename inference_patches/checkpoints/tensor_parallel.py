"""The tensor-parallel sizes that a model's dimensions and its scales allow."""

from collections.abc import Mapping
from typing import Any

from inference_patches.checkpoints import names
from inference_patches.checkpoints.layout import Layout
from inference_patches.formats.packed import GROUP
from inference_patches.formats.schemes import Scheme

_SPLIT_EVENLY = (
    "num_attention_heads",
    "linear_num_key_heads",
    "linear_num_value_heads",
    "intermediate_size",
    "moe_intermediate_size",
)
_SPLIT_BY_INPUTS = ("o_proj", "out_proj", "down_proj", "linear_fc2", "attn.proj")
_VOCABULARY_PADDING = 64


def _input_splits(layout: Layout, vision: bool) -> set[tuple[int, int]]:
    """The inputs of the layers that ranks split by them, each with what must not be cut."""
    splits = set()
    for module, parts in layout.modules.items():
        is_split = module.endswith(_SPLIT_BY_INPUTS) and names.is_vision(module) == vision
        if is_split and isinstance(scheme := layout.scheme(module), Scheme):
            splits.add((scheme.matrix_shape(parts)[1], scheme.input_granule))
    return splits


def working_sizes(config: Mapping[str, Any], layout: Layout, up_to: int = 16) -> list[int]:
    """Of the text model. Where the vision tower does not split, each rank holds all of it."""
    text = config.get("text_config") or config
    kv_heads = text.get("num_key_value_heads") or 1
    vocabulary = text.get("vocab_size") or 1
    splits = {(text.get(key) or 0, 1) for key in _SPLIT_EVENLY} | _input_splits(layout, False)
    splits.add((vocabulary + -vocabulary % _VOCABULARY_PADDING, 1))
    if text.get("num_experts") and "linear_num_key_heads" in text:
        splits.add((text.get("moe_intermediate_size") or 0, GROUP))  # as our experts need
    return [
        size
        for size in range(1, up_to + 1)
        if size == 1 or (_divides(size, splits) and not (kv_heads % size and size % kv_heads))
    ]


def splits_vision(config: Mapping[str, Any], layout: Layout, size: int) -> bool:
    vision = config.get("vision_config") or {}
    even = {(vision.get(key) or 0, 1) for key in ("num_heads", "intermediate_size")}
    return _divides(size, even | _input_splits(layout, True))


def _divides(size: int, splits: set[tuple[int, int]]) -> bool:
    return all(whole % (size * granule) == 0 for whole, granule in splits)
