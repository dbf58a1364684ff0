"""Reads a checkpoint's config and tensor headers, from a folder or the hub."""

import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from inference_patches.checkpoints import (
    declaration,
    documents,
    hub,
    names,
    shards,
    tokenizer_files,
)
from inference_patches.checkpoints.selection import Selection
from inference_patches.checkpoints.shards import Header
from inference_patches.checkpoints.text_config import TextConfig
from inference_patches.errors import CheckpointError

_OTHER_WEIGHTS = (".bin", ".pt")
_MOST_LAYERS, _MOST_EXPERTS = 512, 4096
_LAYER_COUNTS = ("num_hidden_layers", "mtp_num_hidden_layers", "num_layers", "n_layer", "depth")
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
_SMALL_FILES = [shards.INDEX, "config.json", "hf_quant_config.json", *tokenizer_files.FILES]
# What reading a value of a config.json raises where it is missing or of the wrong type.
CONFIG_ERRORS = (ArithmeticError, AttributeError, IndexError, KeyError, TypeError)


@dataclass
class Checkpoint:
    folder: Path  # for a hub name, the cache's, which may hold only the small files
    config: dict[str, Any]
    declaration: declaration.Declaration
    headers: dict[str, Header]  # empty if the weights are not safetensors, or were not asked for

    @functools.cached_property
    def text(self) -> TextConfig:
        return TextConfig.read(self.config)

    @property
    def is_saved_without_vision(self) -> bool:
        has_tower = any(map(names.is_vision, self.headers))
        return bool(self.config.get("language_model_only")) and not has_tower


def is_local(model: str) -> bool:
    return os.path.exists(model) or model.startswith(("/", ".", "~")) or model.count("/") > 1


def is_on_modelscope(model: str) -> bool:
    is_chosen = os.environ.get("VLLM_USE_MODELSCOPE", "").strip().lower() in ("1", "true")
    return is_chosen and not is_local(model)


def is_readable(model: str) -> bool:
    """False for what only vLLM opens: a URL, or a name on ModelScope."""
    return "://" not in model and not is_on_modelscope(model)


def _refuse_gguf(model: str, listed: list[str]) -> None:
    """The hub's `name:Q4_K_M` is one too."""
    suffixes = {Path(name).suffix.lower() for name in (model, *listed)}
    is_among_others = suffixes & {".safetensors", *_OTHER_WEIGHTS}
    if (".gguf" in suffixes and not is_among_others) or (":" in model and not is_local(model)):
        raise CheckpointError(
            f"{model} is GGUF, llama.cpp's format, which this server does not read. Take a "
            "safetensors checkpoint, such as nvidia/Qwen3.8-27B-NVFP4."
        )


def _listing(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise CheckpointError(
            f"{folder} cannot be read: {error.strerror}. Give this user access to it."
        ) from error


def _headers(
    model: str, folder: Path, listed: list[str], selection: Selection
) -> dict[str, Header]:
    on_hub = {} if is_local(model) else hub.headers(model, folder, listed)
    found = shards.read(folder, selection.loads, on_hub)
    if not found and not any(name.endswith(_OTHER_WEIGHTS) for name in listed):
        raise CheckpointError(f"{folder / 'model.safetensors'} is missing. Download it again.")
    return {name: header for shard in found for name, header in shard.placed_headers().items()}


def _quantization_config(folder: Path, config: dict[str, Any]) -> Any:
    """From wherever vLLM would take it."""
    text = config.get("text_config")
    declared = config.get("quantization_config") or config.get("compression_config")
    declared = declared or (isinstance(text, dict) and text.get("quantization_config"))
    # Older ModelOpt releases keep their settings, or just the map of layers, in a file.
    is_mixed = isinstance(declared, dict) and declared.get("quant_algo") == "MIXED_PRECISION"
    if not declared or (is_mixed and "quantized_layers" not in declared):
        return documents.read_object(folder / "hf_quant_config.json") or declared
    return declared


def _overridden(config: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """As in vLLM, a nested config is updated, and any other value replaced."""
    nested = ("text_config", "vision_config")
    return config | {
        key: config[key] | value if key in nested and key in config else value
        for key, value in overrides.items()
    }


def _require_few_enough_parts(folder: Path, config: Mapping[str, Any]) -> None:
    """Whatever goes through them might not end."""
    limits = dict.fromkeys(_LAYER_COUNTS, _MOST_LAYERS) | dict.fromkeys(
        _EXPERT_COUNTS, _MOST_EXPERTS
    )
    for key, value in config.items():
        if isinstance(value, dict) and key.endswith("_config"):
            _require_few_enough_parts(folder, value)
        elif key in limits and isinstance(value, int | float) and value > limits[key]:
            raise CheckpointError(
                f"{folder / 'config.json'} lacks a value or has a wrong one ({key} is {value:,}, "
                f"and no model has over {limits[key]:,}). Download it again."
            )


def folder_of(model: str, revision: str | None, selection: Selection) -> Path:
    if is_local(model):
        return Path(model)
    return hub.snapshot(model, revision, selection.download_dir, _SMALL_FILES)


def read(model: str, revision: str | None = None, selection: Selection | None = None) -> Checkpoint:
    """A folder, or a hub name, of which only the small files and the headers are fetched."""
    _refuse_gguf(model, [])
    folder = folder_of(model, revision, selection := selection or Selection())
    listed = _listing(folder)
    if not is_local(model) and (selection.weights or "config.json" not in listed):
        listed = sorted({*listed, *hub.weight_files(model, folder)})
    _refuse_gguf(model, listed)
    if "config.json" not in listed:
        lack = (
            "it is a file. Name the folder that holds it"
            if folder.is_file()
            else "it has no config.json"
        )
        raise CheckpointError(f"{model} is not a checkpoint folder: {lack}.")
    documents.require_content(folder / "config.json")
    config = _overridden(documents.read_object(folder / "config.json"), selection.overrides)
    if not config.keys() & {"architectures", "model_type"}:
        raise CheckpointError(f"{folder / 'config.json'} names no model. Download it again.")

    _require_few_enough_parts(folder, config)
    headers = _headers(model, folder, listed, selection) if selection.weights else {}
    declared = declaration.read(_quantization_config(folder, config))
    declared = declared.with_option(selection.quantization)
    return Checkpoint(folder, config, declared, headers)
