"""What the Hugging Face hub tells of a checkpoint, short of its weights."""

import contextlib
import errno
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from inference_patches.checkpoints import shards
from inference_patches.checkpoints.shards import Header
from inference_patches.errors import CheckpointError

OTHER_DISK = "name another folder with --download-dir or HF_HOME"
_FULL, _CLOSED = (errno.ENOSPC, errno.EDQUOT), (errno.EACCES, errno.EROFS, errno.ENOTDIR)
_WEIGHTS = (".safetensors", ".bin", ".pt", ".gguf")  # in vLLM's order of preference
_CONNECTIONS = 8


class NotOnHub(CheckpointError):
    pass


@contextlib.contextmanager
def client(name: str) -> Iterator[Any]:
    import huggingface_hub.errors  # comes with vLLM
    import huggingface_hub.utils

    try:
        yield huggingface_hub
    except Exception as error:  # the hub's own, or those of whichever HTTP client it uses
        if isinstance(error, OSError) and error.errno in (*_FULL, *_CLOSED):
            cure = "Free some space" if error.errno in _FULL else "Let this user write there"
            raise CheckpointError(
                f"{name} cannot be saved in {error.filename or 'the cache'}: {error.strerror}. "
                f"{cure}, or {OTHER_DISK}."
            ) from error
        # Only the error's name: its text can hold a mirror's address and password.
        raise NotOnHub(
            f"{name} is no folder here, and the hub does not give it ({type(error).__name__}). "
            "Check the name and the network, and for a gated model run `hf auth login`. A "
            "download that has begun resumes."
        ) from error


def snapshot(name: str, revision: str | None, cache: str | None, files: Sequence[str]) -> Path:
    """The cache's folder of that revision, with those of `files` that it has."""
    with client(name) as hub, hub.utils.disable_progress_bars():
        wanted = list(files)
        return Path(
            hub.snapshot_download(name, revision=revision, cache_dir=cache, allow_patterns=wanted)
        )


def _listing(name: str, folder: Path) -> list[str]:
    try:
        with client(name) as hub:
            return list(hub.list_repo_files(name, revision=folder.name))
    except NotOnHub:
        if not any(file.suffix in _WEIGHTS for file in folder.glob("*")):
            raise
        return os.listdir(folder)  # offline, with what an earlier start fetched


def weight_files(name: str, folder: Path) -> list[str]:
    """Those that vLLM loads from this snapshot. As in a folder, an index decides."""
    if indexed := shards.indexed_files(folder):
        return indexed
    listed = sorted(file for file in _listing(name, folder) if "/" not in file)
    by_kind = ([file for file in listed if file.endswith(suffix)] for suffix in _WEIGHTS)
    return next(filter(None, by_kind), [])


def headers(name: str, folder: Path, files: Sequence[str]) -> dict[str, dict[str, Header]]:
    """Of the safetensors among `files` that the hub has, and the snapshot not yet."""
    absent = [f for f in files if f.endswith(".safetensors") and not (folder / f).exists()]
    found: dict[str, dict[str, Header]] = {}

    def read(file: str) -> None:
        with client(name) as hub, contextlib.suppress(hub.errors.EntryNotFoundError):
            stored = hub.parse_safetensors_file_metadata(name, file, revision=folder.name).tensors
            found[file] = {n: Header.parse(info.dtype, info.shape) for n, info in stored.items()}

    with ThreadPoolExecutor(_CONNECTIONS) as pool:
        list(pool.map(read, absent))
    return found
