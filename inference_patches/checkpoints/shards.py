"""A checkpoint's safetensors files: which tensor comes from which, and whether each is whole."""

import contextlib
import math
import mmap
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import torch

from inference_patches.checkpoints import documents
from inference_patches.errors import CheckpointError

INDEX = "model.safetensors.index.json"
_DTYPES = {
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "BOOL": torch.bool,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}
_MAP_NORESERVE = 0x4000  # without it, Linux refuses to map a file larger than its memory


class Header(NamedTuple):
    dtype: torch.dtype
    shape: list[int]
    place: tuple[Path, int] | None = None  # its file and first byte, once it is on the disk

    @classmethod
    def parse(cls, dtype: str, shape: list[int]) -> "Header":
        return cls(_DTYPES.get(dtype, torch.bits8), shape)

    @property
    def holds_codes(self) -> bool:
        return self.dtype.itemsize == 1

    @property
    def values(self) -> int:
        return math.prod(self.shape)

    def contents(self) -> torch.Tensor | None:
        """For the few small tensors that describe a layer, such as its order of inputs."""
        if self.place is None or not self.values:
            return None
        file, start = self.place
        with file.open("rb") as opened:
            opened.seek(start)
            data = bytearray(opened.read(self.values * self.dtype.itemsize))
        return torch.frombuffer(data, dtype=self.dtype).view(self.shape)


class Shard(NamedTuple):
    file: Path
    headers: dict[str, Header]  # in the order of their bytes
    taken: list[str]  # less those of which another shard has the right copy

    def spans(self) -> dict[str, range]:
        """Each tensor's bytes. The format leaves no gap, and none at the end."""
        sizes = {name: h.values * h.dtype.itemsize for name, h in self.headers.items()}
        start, spans = self.file.stat().st_size - sum(sizes.values()), {}
        for name, size in sizes.items():
            spans[name], start = range(start, start + size), start + size
        return spans

    def placed_headers(self) -> dict[str, Header]:
        """Of the taken tensors."""
        if not self.file.exists():  # it is still on the hub
            return {name: self.headers[name] for name in self.taken}
        spans = self.spans()
        return {n: self.headers[n]._replace(place=(self.file, spans[n].start)) for n in self.taken}

    def mapped(self) -> mmap.mmap:
        with self.file.open("rb") as file:
            return mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE | _MAP_NORESERVE)

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        data, spans = self.mapped(), self.spans()
        for name in self.taken:
            dtype, shape, _ = header = self.headers[name]
            if not header.values:
                yield name, torch.empty(shape, dtype=dtype)
                continue
            flat = torch.frombuffer(
                data, dtype=dtype, count=header.values, offset=spans[name].start
            )
            yield name, flat.view(shape)


def _read_headers(file: Path) -> dict[str, Header]:
    from safetensors import SafetensorError, safe_open  # comes with vLLM

    documents.require_content(file)
    try:
        # It compares the header with the file's size. For torch it would map the file as memory.
        with safe_open(file, "numpy") as opened:
            slices = {name: opened.get_slice(name) for name in opened.offset_keys()}
            return {name: Header.parse(s.get_dtype(), s.get_shape()) for name, s in slices.items()}
    except (OSError, SafetensorError) as error:
        raise CheckpointError(
            f"{file} is cut short or unreadable ({error}). Download it again."
        ) from error


def _weight_map(folder: Path) -> dict[str, str]:
    """Empty if there is no index."""
    if not (folder / INDEX).exists():
        return {}
    weight_map = documents.read_object(folder / INDEX).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict):
        raise CheckpointError(f"{folder / INDEX} has no weight_map. Download it again.")
    return {name: str(file) for name, file in weight_map.items()}


def _on_disk(folder: Path) -> set[str]:
    """Less the `._` files that macOS leaves beside others."""
    return {file.name for file in folder.glob("[!.]*.safetensors")}


def _with_numbered_siblings(files: set[str]) -> set[str]:
    """A shard such as model-00001-of-00003 says which others there are."""
    siblings = set()
    for name in files:
        if found := re.fullmatch(r"(.*-)(\d{5})(-of-(\d{5})\.safetensors)", name):
            first = 0 if f"{found[1]}00000{found[3]}" in files else 1
            numbers = range(first, int(found[4]) + first)
            siblings |= {f"{found[1]}{number:05}{found[3]}" for number in numbers}
    return files | siblings


def _choose_copies(
    headers: Mapping[Path, Mapping[str, Header]], indexed: Mapping[str, Path]
) -> dict[str, Path]:
    chosen: dict[str, Path] = {}
    for file, names in headers.items():
        for name in names:
            if name in headers.get(indexed.get(name, Path()), ()):
                chosen[name] = indexed[name]
            elif chosen.setdefault(name, file) != file:
                raise CheckpointError(
                    f"{name} is in both {chosen[name]} and {file.name}, and no {INDEX} says which "
                    "is right. Move the files of the older save out of the folder."
                )
    return chosen


def indexed_files(folder: Path) -> list[str]:
    return sorted(set(_weight_map(folder).values()))


def read(
    folder: Path,
    is_loaded: Callable[[str], bool],
    on_hub: Mapping[str, dict[str, Header]] = MappingProxyType({}),
) -> list[Shard]:
    """With an index, the files that it lists for the loaded tensors, and the others if whole.

    `on_hub` has the headers of files that are not downloaded yet.
    """
    weight_map = _weight_map(folder)
    needed = {file for name, file in weight_map.items() if is_loaded(name)}
    needed = needed if weight_map else _with_numbered_siblings(_on_disk(folder) | set(on_hub))
    headers = {
        folder / name: on_hub.get(name) or _read_headers(folder / name) for name in sorted(needed)
    }
    for name in sorted(set(weight_map.values()) - needed):
        with contextlib.suppress(CheckpointError):
            headers[folder / name] = on_hub.get(name) or _read_headers(folder / name)
    paths = {name: folder / name for name in set(weight_map.values())}
    chosen = _choose_copies(headers, {name: paths[file] for name, file in weight_map.items()})
    return [
        Shard(file, stored, [name for name in stored if chosen[name] == file])
        for file, stored in headers.items()
    ]


def unlisted(folder: Path) -> list[str]:
    """The files that the index leaves out, and that are therefore not loaded."""
    weight_map = _weight_map(folder)
    return sorted(_on_disk(folder) - set(weight_map.values())) if weight_map else []
