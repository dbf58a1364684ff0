"""Reads a checkpoint's small files as strictly as transformers will, and names a broken one."""

import json
from pathlib import Path
from typing import Any

from inference_patches.errors import CheckpointError

_LFS_POINTER = b"version https://git-lfs"


def unreadable(file: Path, error: Exception) -> CheckpointError:
    return CheckpointError(f"{file} cannot be read: {error}. Mend it or download it again.")


def require_content(file: Path) -> None:
    try:
        with file.open("rb") as opened:
            start = opened.read(len(_LFS_POINTER))
    except FileNotFoundError:
        raise CheckpointError(f"{file} is missing. Download it again.") from None
    except OSError as error:
        raise unreadable(file, error) from error
    if start == _LFS_POINTER:
        raise CheckpointError(f"{file} is a Git LFS pointer. Run `git lfs pull` there.")


def read_text(file: Path) -> str:
    require_content(file)
    try:
        return file.read_text(encoding="utf-8")
    except ValueError as error:
        raise unreadable(file, error) from error


def read_object(file: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        document = json.loads(read_text(file)) if file.exists() else {}
    except (ValueError, RecursionError) as error:
        raise unreadable(file, error) from error
    if not isinstance(document, dict):
        raise CheckpointError(f"{file} holds no JSON object. Download it again.")
    return document
