"""What one rank holds of a model: weights, and cache for each token and each sequence."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from inference_patches.checkpoints import names
from inference_patches.checkpoints.files import Checkpoint
from inference_patches.checkpoints.layout import Layout
from inference_patches.checkpoints.shards import Header
from inference_patches.formats import packed
from inference_patches.formats.schemes import Scheme

_NEEDED_KEYS = (
    "num_hidden_layers",
    "num_attention_heads",
    "hidden_size",
    "vocab_size",
    "max_position_embeddings",
)

# Every rank holds these whole.
_REPLICATED = re.compile(r"hyper_connection|\.ple\.|\.indexer\.|mlp\.gate$|shared_expert_gate$")


@dataclass(frozen=True)
class Footprint:
    text_bytes: int
    vision_bytes: int
    attention_layers: int
    kv_values: int  # of one token in one layer
    gdn_layers: int
    state_bytes: int  # of one sequence in one layer
    index_bytes: int  # of one token in one layer, for sparse attention
    other_states: int  # of one sequence, each of which takes a block in every attention layer
    table_bytes: int  # in the host's memory


def is_known(checkpoint: Checkpoint) -> bool:
    text = checkpoint.text_config
    return bool(checkpoint.headers) and all(isinstance(text.get(key), int) for key in _NEEDED_KEYS)


def _loaded_bytes(scheme: object, parts: Mapping[str, Header]) -> int:
    if isinstance(scheme, Scheme):
        rows, inputs = scheme.matrix_shape(parts)
        return rows * (sum(packed.line_bytes(scheme.format, inputs)) + 16) // packed.QUAD
    return sum(
        part.values * (2 if part.dtype == torch.float32 else part.dtype.itemsize)
        for part in parts.values()
    )


def _rope_table_bytes(text: Mapping[str, Any], head: int) -> int:
    rope = {**text, **(text.get("rope_scaling") or {}), **(text.get("rope_parameters") or {})}
    positions = text["max_position_embeddings"] * (4 if "mrope_section" in rope else 1)
    return int(2 * positions * head * (rope.get("partial_rotary_factor") or 1))


def _state_bytes(text: Mapping[str, Any], ranks: int) -> int:
    keys = text["linear_num_key_heads"] * text["linear_key_head_dim"]
    values = text["linear_num_value_heads"] * text["linear_value_head_dim"]
    convolution = 2 * (2 * keys + values) * (text["linear_conv_kernel_dim"] - 1)
    itemsize = 4 if text.get("mamba_ssm_dtype") == "float32" else 2
    return int(convolution + itemsize * values * text["linear_key_head_dim"]) // ranks


def of_rank(checkpoint: Checkpoint, layout: Layout, ranks: int) -> Footprint:
    text = checkpoint.text_config
    kv_heads = text.get("num_key_value_heads") or text["num_attention_heads"]
    head = checkpoint.head_size

    text_bytes, vision_bytes, table_bytes = _rope_table_bytes(text, head), 0, 0
    for module, parts in layout.modules.items():
        if names.is_draft(module):
            continue
        if ".ngram_embedding" in module:
            table_bytes += _loaded_bytes(None, parts) // ranks
            continue
        size = _loaded_bytes(layout.scheme(module), parts)
        is_matrix = any(len(part.shape) > 1 for part in parts.values())
        if is_matrix and not _REPLICATED.search(module):
            size //= min(ranks, kv_heads) if module.endswith(("k_proj", "v_proj")) else ranks
            if ".experts." in module and module.endswith("down_proj"):
                size += 4 * text["hidden_size"] * (ranks - 1) // ranks  # its row scales are whole
        if names.is_vision(module):
            vision_bytes += size
        else:
            text_bytes += size

    gdn_layers = (text.get("layer_types") or []).count("linear_attention")
    return Footprint(
        text_bytes,
        vision_bytes,
        attention_layers=text["num_hidden_layers"] - gdn_layers,
        kv_values=2 * head * max(1, kv_heads // ranks),
        gdn_layers=gdn_layers,
        state_bytes=_state_bytes(text, ranks) if gdn_layers else 0,
        index_bytes=2
        * (text.get("indexer_head_dim") or 0)
        // (text.get("indexer_compress_ratio") or 1),
        other_states=2 * bool(text.get("ple_layer_ids")) + bool(text.get("indexer_head_dim")),
        table_bytes=table_bytes,
    )
