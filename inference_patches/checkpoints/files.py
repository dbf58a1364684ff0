"""Finds a broken download from a checkpoint's JSON files and tensor headers alone."""

import json
from pathlib import Path
from typing import Any

from inference_patches.errors import CheckpointError

_INDEX = "model.safetensors.index.json"
_LFS_POINTER = b"version https://git-lfs"


def _read_object(file: Path) -> dict[str, Any]:
    try:
        # Strictly UTF-8, as transformers will read it.
        document = json.loads(file.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise CheckpointError(
            f"{file} cannot be read: {error}. Mend it or download it again."
        ) from error
    if not isinstance(document, dict):
        raise CheckpointError(f"{file} holds no JSON object. Download it again.")
    return document


def _check_shard(shard: Path) -> None:
    from safetensors import SafetensorError, safe_open  # comes with vLLM

    try:
        with shard.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise CheckpointError(
                    f"{shard} is a Git LFS pointer, not weights. Run `git lfs pull` there."
                )
        safe_open(shard, "pt")  # compares the header with the file's size
    except FileNotFoundError:
        raise CheckpointError(f"{shard} is missing. Download it again.") from None
    except (OSError, SafetensorError) as error:
        raise CheckpointError(
            f"{shard} is cut short or unreadable ({error}). Download it again."
        ) from error


def check_config(folder: Path) -> None:
    if not (folder / "config.json").is_file():
        raise CheckpointError(f"{folder} is not a checkpoint folder: it has no config.json.")
    _read_object(folder / "config.json")


def check_shards(folder: Path) -> None:
    """With an index, only the files that it lists: vLLM loads no others."""
    if not (folder / _INDEX).exists():
        for shard in sorted(folder.glob("*.safetensors")):
            _check_shard(shard)
        return
    weight_map = _read_object(folder / _INDEX).get("weight_map")
    if not isinstance(weight_map, dict):
        raise CheckpointError(f"{folder / _INDEX} has no weight_map. Download it again.")
    for name in sorted(set(map(str, weight_map.values()))):
        _check_shard(folder / name)
