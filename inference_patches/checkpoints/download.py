"""Fetches a checkpoint's weights into the hub's cache, where vLLM then finds them.

The hub's client starts a file anew after an interruption, and a checkpoint may be one file of
22 GB. So its transfer goes into a partial file of ours, which becomes the cache's blob.
"""

import fcntl
import hashlib
import shutil
import sys
from pathlib import Path
from typing import Any, NamedTuple

from inference_patches.checkpoints import hub
from inference_patches.errors import CheckpointError

_SPARE_BYTES = 256 << 20  # for the caches that the start goes on to write
_SHA256_DIGITS = 64
_SECONDS_BETWEEN_LOG_LINES = 30


class _File(NamedTuple):
    name: str
    url: str
    size: int
    blob: Path  # named after its hash

    @property
    def partial(self) -> Path:
        return self.blob.with_suffix(".incomplete")

    @property
    def bytes_here(self) -> int:
        return next((file.stat().st_size for file in (self.blob, self.partial) if file.exists()), 0)


def _describe(name: str, folder: Path, file: str) -> _File:
    with hub.client(name) as client:
        url = client.hf_hub_url(name, file, revision=folder.name)
        found = client.get_hf_file_metadata(url)
        return _File(file, url, found.size, folder.parents[1] / "blobs" / Path(found.etag).name)


def _require_room(name: str, folder: Path, needed: int) -> None:
    if needed and (free := shutil.disk_usage(folder).free) < needed + _SPARE_BYTES:
        raise CheckpointError(
            f"{name} needs {(needed + _SPARE_BYTES) / 1e9:.1f} GB more in {folder.parents[2]}, "
            f"where {free / 1e9:.1f} GB are free. Free some space, or {hub.OTHER_DISK}."
        )


def _is_intact(file: _File) -> bool:
    """A crash can leave anything at the end of a file."""
    with file.partial.open("rb") as content:
        is_sha256 = len(file.blob.name) == _SHA256_DIGITS  # as every large file's is
        return is_sha256 and hashlib.file_digest(content, "sha256").hexdigest() == file.blob.name


def _transfer(client: Any, file: _File, progress: Any) -> None:
    from tqdm.utils import CallbackIOWrapper

    with file.partial.open("ab") as partial:
        is_resumed = bool(start := partial.tell())
        if start < file.size:
            client.file_download.http_get(
                file.url,
                CallbackIOWrapper(progress.update, partial, "write"),
                resume_size=start,
                headers=client.utils.build_hf_headers(),
                expected_size=file.size,
            )
    if is_resumed:
        progress.set_description(f"Checking {file.name}")
    if is_resumed and not _is_intact(file):
        file.partial.unlink()
        progress.update(-file.size)
        progress.set_description(f"Damaged, so downloading {file.name} again")
        _transfer(client, file, progress)
    else:
        file.partial.rename(file.blob)


def _fetch(name: str, folder: Path, files: list[_File]) -> None:
    from tqdm import tqdm  # comes with the hub's client

    total, here = sum(file.size for file in files), sum(file.bytes_here for file in files)
    _require_room(name, folder, total - here)
    pace = 0.5 if sys.stderr.isatty() else _SECONDS_BETWEEN_LOG_LINES
    with (
        tqdm(total=total, initial=here, unit="B", unit_scale=True, mininterval=pace) as progress,
        hub.client(name) as client,
        client.utils.disable_progress_bars(),
    ):
        for file in files:
            progress.set_description(f"Downloading {name}", refresh=False)
            # The hub serves a larger file only by its own protocol, which cannot resume.
            if not file.blob.exists() and file.size <= client.constants.MAX_HTTP_DOWNLOAD_SIZE:
                _transfer(client, file, progress)
            owed = file.size - file.bytes_here
            client.hf_hub_download(
                name, file.name, revision=folder.name, cache_dir=folder.parents[2]
            )
            progress.update(owed)


def complete(name: str, folder: Path) -> bool:
    """Adds the weights to the snapshot in `folder`. Returns whether any were missing."""
    if not (absent := [f for f in hub.weight_files(name, folder) if not (folder / f).exists()]):
        return False
    with hub.client(name):
        lock = (folder.parents[1] / "download.lock").open("w")
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print(f"Waiting for another process, which is downloading {name}.", file=sys.stderr)
            fcntl.flock(lock, fcntl.LOCK_EX)
        _fetch(name, folder, [_describe(name, folder, file) for file in absent])
    return True
