"""What one rank holds of a model: weights, and cache for each token and each sequence."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from inference_patches.checkpoints import drafter, names, tensor_parallel
from inference_patches.checkpoints.files import Checkpoint
from inference_patches.checkpoints.layout import Layout
from inference_patches.checkpoints.shards import Header
from inference_patches.checkpoints.text_config import TextConfig
from inference_patches.formats import packed
from inference_patches.formats.schemes import Scheme

# Every rank holds these whole.
_REPLICATED = re.compile(r"hyper_connection|\.ple\.|\.indexer\.|mlp\.gate$|shared_expert_gate$")
_REPLICATED_IN_A_DRAFTER = re.compile(r"^fc\.|kernel_projection")


@dataclass(frozen=True)
class Footprint:
    text_bytes: int
    embedding_bytes: int  # of those; none if the head shares them
    head_bytes: int
    vision_bytes: int
    attention_layers: int
    kv_values: int  # of one token in one layer
    gdn_layers: int
    state_bytes: int  # of one sequence in one layer
    history_bytes: int  # by which each draft lengthens that
    index_bytes: int  # of one token in one layer, for sparse attention
    other_states: int  # of one sequence, each of which takes a block in every attention layer
    table_bytes: int  # in the host's memory


@dataclass(frozen=True)
class DraftFootprint:
    weight_bytes: int = 0
    attention_layers: int = 0  # whose cache grows with the model's
    window_values: int = 0  # of one token, in all the layers that keep only a window
    window: int = 0
    expert_bytes: int = 0  # of the weights


def is_known(checkpoint: Checkpoint) -> bool:
    text = checkpoint.text
    sizes = text.num_hidden_layers, text.num_attention_heads, text.hidden_size, text.vocab_size
    return bool(checkpoint.headers and all(sizes) and text.max_position_embeddings)


def _fp8_bytes(rows: int, inputs: int) -> int:
    return packed.size_bytes("fp8", rows, inputs)


def _plain_bytes(parts: Mapping[str, Header]) -> int:
    return sum(
        part.values * (2 if part.dtype == torch.float32 else part.dtype.itemsize)
        for part in parts.values()
    )


def _rope_table_bytes(text: TextConfig) -> int:
    own = text.settings
    rope = {**own, **(own.get("rope_scaling") or {}), **(own.get("rope_parameters") or {})}
    positions = text.max_position_embeddings * (4 if "mrope_section" in rope else 1)
    return int(2 * positions * text.head_size * (rope.get("partial_rotary_factor") or 1))


def _history_bytes(text: TextConfig) -> int:
    """Of one input to a GDN layer's convolution."""
    keys = text.linear_num_key_heads * text.linear_key_head_dim
    return 2 * (2 * keys + text.linear_num_value_heads * text.linear_value_head_dim)


def _state_bytes(text: TextConfig, ranks: int, state_type: str) -> int:
    values = text.linear_num_value_heads * text.linear_value_head_dim
    convolution = _history_bytes(text) * (text.linear_conv_kernel_dim - 1)
    itemsize = 4 if text.state_type(state_type) == "float32" else 2
    return (convolution + itemsize * values * text.linear_key_head_dim) // ranks


def _kv_values(text: TextConfig, ranks: int) -> int:
    return 2 * text.head_size * max(1, text.kv_heads // ranks)


def share(module: str, size: int, text: TextConfig, ranks: int) -> int:
    """One rank's bytes of a matrix that has `size` in all."""
    if _REPLICATED.search(module):
        return size
    if module.endswith(("k_proj", "v_proj")):
        return size // min(ranks, text.kv_heads)
    if ".experts." in module and module.endswith("down_proj"):  # its row scales are whole
        return (size + 4 * text.hidden_size * (ranks - 1)) // ranks
    return size // ranks


def module_bytes(module: str, layout: Layout, text: TextConfig, ranks: int) -> int:
    parts = layout.parts(module)
    scheme, held = layout.scheme(module), layout.held_scheme(module)
    if isinstance(scheme, Scheme) and isinstance(held, Scheme):
        is_split = ranks > 1 and tensor_parallel.splits_inputs(module)
        inputs = scheme.matrix_shape(parts)[1] // ranks if is_split else 0
        size = scheme.size_bytes(parts, held.cut_at(inputs))
    else:
        size = _plain_bytes(parts)
    is_matrix = any(len(part.shape) > 1 for part in parts.values())
    return share(module, size, text, ranks) if is_matrix else size


def of_draft_layer(
    checkpoint: Checkpoint, layout: Layout, ranks: int, is_rounded: bool
) -> DraftFootprint:
    """With `is_rounded`, its 16-bit linears are held in FP8, but for a mixture's own."""
    text, total = checkpoint.text, 0
    for module, parts in layout.modules.items():
        if not names.is_draft(module):
            continue
        is_rounded_here = is_rounded and not re.search(r"\.experts\b|gate$", module)
        if is_rounded_here and layout.scheme(module) is None and len(parts["weight"].shape) == 2:
            total += share(module, _fp8_bytes(*parts["weight"].shape), text, ranks)
        else:
            total += module_bytes(module, layout, text, ranks)
    experts = sum(
        module_bytes(module, layout, text, ranks)
        for module in layout.modules
        if names.is_draft(module) and re.search(r"\.experts\b", module)
    )
    return DraftFootprint(total, text.mtp_num_hidden_layers, expert_bytes=experts)


def of_drafter(checkpoint: Checkpoint, ranks: int) -> DraftFootprint:
    text = checkpoint.text
    total = _rope_table_bytes(text)
    for name, size in drafter.sizes(checkpoint.config).items():
        if len(size) != 2 or name.startswith("candidate_selector."):
            total += 2 * math.prod(size)
        elif _REPLICATED_IN_A_DRAFTER.search(name):
            total += _fp8_bytes(*size)
        else:
            module = name.removesuffix(".weight")
            copies = 2 if module.endswith(("k_proj", "v_proj")) else 1  # one is for the context
            total += copies * share(module, _fp8_bytes(*size), text, ranks)
    values = _kv_values(text, ranks) * text.num_hidden_layers
    window = text.sliding_window or text.max_position_embeddings
    return DraftFootprint(total, window_values=values, window=window)


def of_draft_head(checkpoint: Checkpoint, layout: Layout, ranks: int, format: str) -> int:
    """Of a copy of the head in that format. A head that has it already needs none."""
    text, scheme = checkpoint.text, layout.layer_scheme("lm_head")
    if isinstance(scheme, Scheme) and scheme.format == format:
        return 0
    return packed.size_bytes(format, text.vocab_size, text.hidden_size) // ranks


def of_rank(
    checkpoint: Checkpoint, layout: Layout, ranks: int, state_type: str = "auto"
) -> Footprint:
    text = checkpoint.text
    text_bytes, embedding_bytes, vision_bytes, table_bytes = _rope_table_bytes(text), 0, 0, 0
    for module, parts in layout.modules.items():
        if names.is_draft(module):
            continue
        if ".ngram_embedding" in module:
            table_bytes += _plain_bytes(parts) // ranks
        elif names.is_vision(module):
            vision_bytes += module_bytes(module, layout, text, ranks)
        else:
            text_bytes += (size := module_bytes(module, layout, text, ranks))
            if names.bare(module) == "embed_tokens" and layout.holds("lm_head"):
                embedding_bytes = size

    gdn_layers = text.layer_types.count("linear_attention")
    return Footprint(
        text_bytes,
        embedding_bytes,
        head_bytes=module_bytes("lm_head", layout, text, ranks) if embedding_bytes else 0,
        vision_bytes=vision_bytes,
        attention_layers=text.num_hidden_layers - gdn_layers,
        kv_values=_kv_values(text, ranks),
        gdn_layers=gdn_layers,
        state_bytes=_state_bytes(text, ranks, state_type) if gdn_layers else 0,
        history_bytes=_history_bytes(text) // ranks if gdn_layers else 0,
        index_bytes=2 * text.indexer_head_dim // text.indexer_compress_ratio,
        other_states=(2 if text.settings.get("ple_layer_ids") else 0)
        + (1 if text.indexer_head_dim else 0),
        table_bytes=table_bytes,
    )
