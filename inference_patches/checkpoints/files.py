"""Reads a checkpoint's JSON files and tensor headers, and names a broken download."""

import contextlib
import json
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from inference_patches.checkpoints import declaration
from inference_patches.errors import CheckpointError

# As --load-format names them.
SAFETENSORS_LOADERS = ("auto", "hf", "safetensors", "fastsafetensors")
_WEIGHT_FILES = ("*.safetensors", "*.bin", "*.pt", "*.gguf")
_INDEX = "model.safetensors.index.json"
_SMALL_FILES = [
    _INDEX,
    "config.json",
    "hf_quant_config.json",
    "tokenizer_config.json",
    "chat_template.jinja",
]
_LFS_POINTER = b"version https://git-lfs"
_DTYPES = {
    "U8": torch.uint8,
    "I8": torch.int8,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}


class NotOnHub(CheckpointError):
    pass


class Header(NamedTuple):
    dtype: torch.dtype
    shape: list[int]

    @classmethod
    def parse(cls, dtype: str, shape: list[int]) -> "Header":
        return cls(_DTYPES.get(dtype, torch.bits8), shape)

    @property
    def holds_codes(self) -> bool:
        return self.dtype.itemsize == 1

    @property
    def values(self) -> int:
        return math.prod(self.shape)


@dataclass
class Checkpoint:
    config: dict[str, Any]
    declaration: declaration.Declaration
    headers: dict[str, Header]  # empty if the weights are not safetensors, or were not asked for
    chat_template: str

    @property
    def text_config(self) -> dict[str, Any]:
        return dict(self.config.get("text_config") or self.config)

    @property
    def head_size(self) -> int:
        text = self.text_config
        return int(text.get("head_dim") or text["hidden_size"] // text["num_attention_heads"])


def _read_text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8")  # strictly, as transformers will
    except (OSError, ValueError) as error:
        raise _unreadable(file, error) from error


def _unreadable(file: Path, error: Exception) -> CheckpointError:
    return CheckpointError(f"{file} cannot be read: {error}. Mend it or download it again.")


def _read_object(file: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        document = json.loads(_read_text(file)) if file.exists() else {}
    except ValueError as error:
        raise _unreadable(file, error) from error
    if not isinstance(document, dict):
        raise CheckpointError(f"{file} holds no JSON object. Download it again.")
    return document


def _read_shard(shard: Path) -> dict[str, Header]:
    from safetensors import SafetensorError, safe_open  # comes with vLLM

    try:
        with shard.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise CheckpointError(
                    f"{shard} is a Git LFS pointer, not weights. Run `git lfs pull` there."
                )
        with safe_open(shard, "pt") as opened:  # compares the header with the file's size
            slices = {name: opened.get_slice(name) for name in opened.offset_keys()}
            return {name: Header.parse(s.get_dtype(), s.get_shape()) for name, s in slices.items()}
    except FileNotFoundError:
        raise CheckpointError(f"{shard} is missing. Download it again.") from None
    except (OSError, SafetensorError) as error:
        raise CheckpointError(
            f"{shard} is cut short or unreadable ({error}). Download it again."
        ) from error


def _shards(folder: Path) -> list[Path]:
    """With an index, only the files that it lists: vLLM loads no others."""
    if not (folder / _INDEX).exists():
        return sorted(folder.glob("*.safetensors"))
    weight_map = _read_object(folder / _INDEX).get("weight_map")
    if not isinstance(weight_map, dict):
        raise CheckpointError(f"{folder / _INDEX} has no weight_map. Download it again.")
    return [folder / name for name in sorted(set(map(str, weight_map.values())))]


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
    return Path(model).exists() or model.startswith(("/", ".", "~")) or model.count("/") > 1


def is_readable(model: str) -> bool:
    """False for what only vLLM opens: a GGUF file, a URL, `name:quantisation`, ModelScope."""
    if Path(model).exists():
        return Path(model).is_dir()
    return ":" not in model and os.environ.get("VLLM_USE_MODELSCOPE", "").lower() != "true"


def _folder(model: str, revision: str | None) -> Path:
    """For a hub name, the cache's folder, with at least the small files in it."""
    if is_local(model):
        return Path(model)
    with hub(model) as client, client.utils.disable_progress_bars():
        return Path(client.snapshot_download(model, revision=revision, allow_patterns=_SMALL_FILES))


def read_headers(model: str, revision: str | None) -> dict[str, Header]:
    return _headers(_folder(model, revision), model, revision)


def _headers(folder: Path, model: str, revision: str | None) -> dict[str, Header]:
    shards = _shards(folder)
    if is_local(model) or (shards and all(shard.exists() for shard in shards)):
        return {name: header for shard in shards for name, header in _read_shard(shard).items()}
    with hub(model) as client, contextlib.suppress(client.errors.NotASafetensorsRepoError):
        files = client.get_safetensors_metadata(model, revision=revision).files_metadata.values()
        tensors = {name: info for file in files for name, info in file.tensors.items()}
        return {name: Header.parse(info.dtype, info.shape) for name, info in tensors.items()}
    return {}


def _quantization_config(folder: Path, config: dict[str, Any]) -> Any:
    """From wherever vLLM would take it."""
    text = config.get("text_config")
    declared = config.get("quantization_config") or config.get("compression_config")
    declared = declared or (isinstance(text, dict) and text.get("quantization_config"))
    # Older ModelOpt releases keep their settings, or just the map of layers, in a file.
    is_mixed = isinstance(declared, dict) and declared.get("quant_algo") == "MIXED_PRECISION"
    if not declared or (is_mixed and "quantized_layers" not in declared):
        return _read_object(folder / "hf_quant_config.json") or declared
    return declared


def _chat_template(folder: Path) -> str:
    if (file := folder / "chat_template.jinja").exists():
        return _read_text(file)
    return str(_read_object(folder / "tokenizer_config.json").get("chat_template", ""))


def read(model: str, revision: str | None = None, *, weights: bool = True) -> Checkpoint:
    """A folder, or a hub name, of which only the small files and the headers are fetched."""
    folder = _folder(model, revision)
    if not (folder / "config.json").is_file():
        raise CheckpointError(f"{model} is not a checkpoint folder: it has no config.json.")
    config = _read_object(folder / "config.json")
    if not config.keys() & {"architectures", "model_type"}:
        raise CheckpointError(f"{folder / 'config.json'} names no model. Download it again.")
    headers = _headers(folder, model, revision) if weights else {}
    has_weight_files = any(file for pattern in _WEIGHT_FILES for file in folder.glob(pattern))
    if weights and is_local(model) and not has_weight_files:
        raise CheckpointError(f"{folder / 'model.safetensors'} is missing. Download it again.")
    declared = declaration.read(_quantization_config(folder, config))
    return Checkpoint(config, declared, headers, _chat_template(folder))
