"""The tensor-parallel sizes that a model's dimensions and its scales allow."""

from collections.abc import Mapping
from typing import Any

from inference_patches.checkpoints import names
from inference_patches.checkpoints.layout import Layout
from inference_patches.formats.schemes import Scheme

_SPLIT_EVENLY = (
    "num_attention_heads",
    "linear_num_key_heads",
    "linear_num_value_heads",
    "intermediate_size",
    "moe_intermediate_size",
)
_SPLIT_BY_INPUTS = ("o_proj", "out_proj", "down_proj", "linear_fc2", "attn.proj")


def _input_splits(layout: Layout) -> set[tuple[int, int]]:
    """The inputs of the layers that ranks split by them, each with what must not be cut."""
    splits = set()
    for module, parts in layout.modules.items():
        scheme = layout.scheme(module) if module.endswith(_SPLIT_BY_INPUTS) else None
        if isinstance(scheme, Scheme) and not names.is_draft(module):
            _, inputs = scheme.matrix_shape({name: part.shape for name, part in parts.items()})
            splits.add((inputs, scheme.input_granule))
    return splits


def working_sizes(config: Mapping[str, Any], layout: Layout, up_to: int) -> list[int]:
    text = config.get("text_config") or config
    kv_heads = text.get("num_key_value_heads") or 1
    splits = _input_splits(layout)

    def works(size: int) -> bool:
        return (
            all((text.get(key) or 0) % size == 0 for key in _SPLIT_EVENLY)
            and (config.get("vision_config") or {}).get("num_heads", 0) % size == 0
            and (kv_heads % size == 0 or size % kv_heads == 0)
            and all(inputs % (size * granule) == 0 for inputs, granule in splits)
        )

    # vLLM pads the vocabulary to a multiple of 64, which only powers of two always divide.
    powers = [1 << bit for bit in range(1, up_to.bit_length())]
    return [1, *filter(works, powers)]
