"""Reads a checkpoint's config and tensor headers, from a folder or the hub."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from inference_patches.checkpoints import declaration, documents, shards, tokenizer_files
from inference_patches.checkpoints.selection import Selection
from inference_patches.checkpoints.shards import Header
from inference_patches.errors import CheckpointError

_OTHER_WEIGHTS = ("*.bin", "*.pt", "*.gguf")
_SMALL_FILES = [shards.INDEX, "config.json", "hf_quant_config.json", *tokenizer_files.FILES]
# What reading a value of a config.json raises where it is missing or of the wrong type.
CONFIG_ERRORS = (ArithmeticError, AttributeError, IndexError, KeyError, TypeError)


class NotOnHub(CheckpointError):
    pass


@dataclass
class Checkpoint:
    folder: Path  # for a hub name, the cache's, which may hold only the small files
    config: dict[str, Any]
    declaration: declaration.Declaration
    headers: dict[str, Header]  # empty if the weights are not safetensors, or were not asked for

    @property
    def text_config(self) -> dict[str, Any]:
        return {**(self.config.get("text_config") or self.config)}

    @property
    def has_gdn_layers(self) -> bool:
        return "linear_num_key_heads" in self.text_config

    @property
    def head_size(self) -> int:
        text = self.text_config
        return int(text.get("head_dim") or text["hidden_size"] // text["num_attention_heads"])


@contextlib.contextmanager
def hub(model: str) -> Iterator[Any]:
    import huggingface_hub.errors  # comes with vLLM
    import huggingface_hub.utils

    try:
        yield huggingface_hub
    except Exception as error:  # the hub's own, or those of whichever HTTP client it uses
        # Only the error's name: its text can hold a mirror's address and password.
        raise NotOnHub(
            f"{model} is no folder here, and the hub does not give it ({type(error).__name__}). "
            "Check the name and the network, and for a gated model run `hf auth login`."
        ) from error


def is_local(model: str) -> bool:
    return os.path.exists(model) or model.startswith(("/", ".", "~")) or model.count("/") > 1


def is_on_modelscope(model: str) -> bool:
    is_chosen = os.environ.get("VLLM_USE_MODELSCOPE", "").strip().lower() in ("1", "true")
    return is_chosen and not is_local(model)


def is_readable(model: str) -> bool:
    """False for what only vLLM opens: a GGUF file, a URL, `name:quantisation`, ModelScope."""
    if os.path.exists(model):
        return os.path.isdir(model)
    return ":" not in model and not is_on_modelscope(model)


def _folder(model: str, revision: str | None) -> Path:
    if is_local(model):
        return Path(model)
    with hub(model) as client, client.utils.disable_progress_bars():
        return Path(client.snapshot_download(model, revision=revision, allow_patterns=_SMALL_FILES))


def _headers_on_hub(model: str, revision: str | None) -> dict[str, Header]:
    with hub(model) as client, contextlib.suppress(client.errors.NotASafetensorsRepoError):
        listed = client.get_safetensors_metadata(model, revision=revision)
        return {
            name: Header.parse(info.dtype, info.shape)
            for file, stored in listed.files_metadata.items()
            for name, info in stored.tensors.items()
            if listed.weight_map.get(name, file) == file
        }
    return {}


def _headers_on_disk(folder: Path, selection: Selection) -> dict[str, Header]:
    found = shards.read(folder, selection.loads)
    if not found and not any(file for pattern in _OTHER_WEIGHTS for file in folder.glob(pattern)):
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


def _require_few_enough_layers(checkpoint: Checkpoint) -> None:
    """Whatever goes through them might not end."""
    text = checkpoint.config.get("text_config")
    layers = (text if isinstance(text, dict) else checkpoint.config).get("num_hidden_layers")
    if checkpoint.headers and isinstance(layers, int) and layers > len(checkpoint.headers):
        raise CheckpointError(
            f"{checkpoint.folder / 'config.json'} lacks a value or has a wrong one ({layers} "
            "layers are more than there are tensors). Download it again."
        )


def read(model: str, revision: str | None = None, selection: Selection | None = None) -> Checkpoint:
    """A folder, or a hub name, of which only the small files and the headers are fetched."""
    folder, selection = _folder(model, revision), selection or Selection()
    try:
        listed = os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        listed = []
    except OSError as error:
        raise CheckpointError(
            f"{folder} cannot be read: {error.strerror}. Give this user access to it."
        ) from error
    if "config.json" not in listed:
        raise CheckpointError(f"{model} is not a checkpoint folder: it has no config.json.")
    documents.require_content(folder / "config.json")
    config = _overridden(documents.read_object(folder / "config.json"), selection.overrides)
    if not config.keys() & {"architectures", "model_type"}:
        raise CheckpointError(f"{folder / 'config.json'} names no model. Download it again.")

    if not selection.weights:
        headers = {}
    elif is_local(model) or shards.are_downloaded(folder):
        headers = _headers_on_disk(folder, selection)
    else:
        headers = _headers_on_hub(model, revision)
    declared = declaration.read(_quantization_config(folder, config))
    declared = declared.with_option(selection.quantization)
    _require_few_enough_layers(checkpoint := Checkpoint(folder, config, declared, headers))
    return checkpoint
