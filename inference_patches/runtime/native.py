"""The compiled module and the kernel files installed beside it. Needs neither torch nor a GPU."""

import functools
import hashlib
import importlib
import json
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from inference_patches.errors import SetupError

_CURE = "Reinstall inference-patches with pip, which compiles it (see the README)."


@dataclass(frozen=True)
class Kernel:
    """One kernel and what ptxas gave it on sm_70."""

    name: str
    registers: int
    stack_bytes: int
    spill_bytes: int


@functools.cache
def bindings() -> ModuleType:
    try:
        return importlib.import_module("inference_patches_native.bindings")
    except ImportError as error:
        raise SetupError(f"The compiled extension does not load: {error}. {_CURE}") from error


def limit(name: str) -> int:
    """A size that the kernels were built for, as csrc/bindings/limits.cpp names it."""
    return int(getattr(bindings().limits, name))


def _kernel_folder() -> Path:
    return Path(str(bindings().__file__)).with_name("kernels")


def require(operator: str) -> None:
    """Raise unless the operator's entry point and kernel files are installed."""
    suffixes = "json", "sm_70.cubin", "compute_70.ptx"
    files = (_kernel_folder() / f"{operator}.{suffix}" for suffix in suffixes)
    if not hasattr(bindings(), operator) or not all(file.is_file() for file in files):
        raise SetupError(f"The native operator {operator} is missing. {_CURE}")


def kernels(operator: str = "*") -> list[Kernel]:
    found = [
        Kernel(**fields)
        for report in _kernel_folder().glob(f"{operator}.json")
        for fields in json.loads(report.read_bytes())
    ]
    if not found:
        raise SetupError(f"No kernel is installed in {_kernel_folder()}. {_CURE}")
    return sorted(found, key=lambda kernel: kernel.name)


def build(operator: str, capability: tuple[int, int], keeps_m8n8k4: bool = False) -> Path:
    """The file that a card loads."""
    major, _ = capability
    # A cubin runs on every card of its major capability, and PTX on every later one.
    suffixes = [f"sm_{major}0.cubin", "compute_70.ptx"]
    if capability >= (7, 5) and not keeps_m8n8k4:
        suffixes.insert(0, "sm_75.cubin" if major == 7 else "compute_75.ptx")
    files = (_kernel_folder() / f"{operator}.{suffix}" for suffix in suffixes)
    return next(filter(Path.is_file, files))


@functools.cache
def kernel_hash() -> str:
    """Identifies the device code, so that a figure can be tied to the kernels that gave it."""
    code = b"".join(file.read_bytes() for file in sorted(_kernel_folder().glob("*.ptx")))
    return hashlib.sha256(code).hexdigest()[:12]
