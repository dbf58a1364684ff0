"""The tensor-parallel sizes that a model's dimensions allow."""

from collections.abc import Mapping
from typing import Any

from inference_patches.errors import CheckpointError
from inference_patches.formats.packed import GROUP

_SPLIT_EVENLY = (
    "num_attention_heads",
    "linear_num_key_heads",
    "linear_num_value_heads",
    "intermediate_size",
)


def read_config(model: str, revision: str | None) -> dict[str, Any]:
    """The config.json of a folder or a hub name."""
    from transformers import PretrainedConfig  # takes seconds, and one card does not need it

    try:
        config: dict[str, Any] = PretrainedConfig.get_config_dict(model, revision=revision)[0]
    except (OSError, ValueError) as error:
        raise CheckpointError(f"The config.json of {model} cannot be read: {error}") from error
    return config


def working_sizes(config: Mapping[str, Any], up_to: int) -> list[int]:
    text = config.get("text_config") or config
    groups = (config.get("quantization_config") or {}).get("config_groups", {}).values()
    has_nvfp4 = any((group.get("weights") or {}).get("group_size") == GROUP for group in groups)
    kv_heads = text.get("num_key_value_heads") or 1

    def works(size: int) -> bool:
        return (
            all((text.get(key) or 0) % size == 0 for key in _SPLIT_EVENLY)
            and (config.get("vision_config") or {}).get("num_heads", 0) % size == 0
            and (kv_heads % size == 0 or size % kv_heads == 0)
            and not (has_nvfp4 and (text.get("intermediate_size") or 0) // size % GROUP)
        )

    # vLLM pads the vocabulary to a multiple of 64, which only powers of two always divide.
    powers = [1 << bit for bit in range(1, up_to.bit_length())]
    return [1, *filter(works, powers)]
