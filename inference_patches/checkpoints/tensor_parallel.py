"""The tensor-parallel sizes that a model's dimensions and its scales allow."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from inference_patches.checkpoints import names
from inference_patches.checkpoints.layout import Layout
from inference_patches.checkpoints.text_config import TextConfig
from inference_patches.formats.packed import GROUP
from inference_patches.formats.schemes import Scheme

_SPLIT_BY_INPUTS = ("o_proj", "out_proj", "down_proj", "linear_fc2", "attn.proj")
_VOCABULARY_PADDING = 64
ACT_ORDER = "Its act-order scatters each group's inputs"


def splits_inputs(module: str) -> bool:
    return module.endswith(_SPLIT_BY_INPUTS)


def _split_modules(layout: Layout, vision: bool) -> list[str]:
    return [m for m in layout.modules if splits_inputs(m) and names.is_vision(m) == vision]


def _input_splits(layout: Layout, vision: bool) -> set[tuple[int, int]]:
    """The inputs of the layers that ranks split by them, each with what must not be cut."""
    return {
        (scheme.matrix_shape(layout.modules[module])[1], scheme.input_granule)
        for module in _split_modules(layout, vision)
        if isinstance(scheme := layout.scheme(module), Scheme)
    }


def _sizes_for_act_order(layout: Layout, sizes: Iterable[int], vision: bool = False) -> list[int]:
    """Those that keep each input with its group. Of a layer's experts, the first is asked."""
    working = list(sizes)
    for module in _split_modules(layout, vision):
        if not re.search(r"\.experts\.[1-9]", module):
            working = layout.act_order_sizes(module, working)
    return working


def _even_sizes(text: TextConfig, layout: Layout, up_to: int = 16) -> list[int]:
    """Of the text model. Where the vision tower does not split, each rank holds all of it."""
    kv_heads, vocabulary = text.kv_heads or 1, text.vocab_size
    heads = text.num_attention_heads, text.linear_num_key_heads, text.linear_num_value_heads
    widths = text.intermediate_size, text.moe_intermediate_size
    splits = {(size, 1) for size in (*heads, *widths)} | _input_splits(layout, False)
    splits.add((vocabulary + -vocabulary % _VOCABULARY_PADDING, 1))
    if text.has_gdn_experts:
        splits.add((text.moe_intermediate_size, GROUP))  # as our experts need
    return [
        size
        for size in range(1, up_to + 1)
        if size == 1 or (_divides(size, splits) and not (kv_heads % size and size % kv_heads))
    ]


def working_sizes(text: TextConfig, layout: Layout, up_to: int = 16) -> list[int]:
    return _sizes_for_act_order(layout, _even_sizes(text, layout, up_to))


def is_limited_by_act_order(text: TextConfig, layout: Layout) -> bool:
    return working_sizes(text, layout) != _even_sizes(text, layout)


def splits_vision(config: Mapping[str, Any], layout: Layout, size: int) -> bool:
    vision = config.get("vision_config") or {}
    even = {(vision.get(key) or 0, 1) for key in ("num_heads", "intermediate_size")}
    divides = _divides(size, even | _input_splits(layout, True))
    return divides and bool(_sizes_for_act_order(layout, [size], vision=True))


def _divides(size: int, splits: set[tuple[int, int]]) -> bool:
    return all(whole % (size * granule) == 0 for whole, granule in splits)
