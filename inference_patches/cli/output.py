"""The file that --json names."""

import json
import os
from pathlib import Path
from typing import Any

from inference_patches.errors import SetupError


def require_writable(file: Path | None, option: str = "--json") -> None:
    """Before minutes of work."""
    if file and (file.is_dir() or not file.parent.is_dir()):
        raise SetupError(f"{option} {file} is not a file in an existing folder.")
    if file and not os.access(file if file.exists() else file.parent, os.W_OK):
        raise SetupError(f"{option} {file} cannot be written by this user. Name another file.")


def write(file: Path | None, document: dict[str, Any]) -> None:
    if file:
        file.write_text(json.dumps(document, indent=1) + "\n")
