"""Adds a wheel of vLLM without its dependencies, which would replace our torch."""

import fcntl
import hashlib
import importlib
import os
import re
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

import platformdirs

from inference_patches import vllm_version
from inference_patches.errors import SetupError

_OLDEST_PYTHON = (3, 11)
_LINES_OF_A_FAILURE = 10
_PINS = [f"vllm=={vllm_version.VERSION}"]


def _folder(pins: Sequence[str]) -> Path:
    digest = hashlib.sha256(os.fsencode(" ".join([sys.executable, *pins]))).hexdigest()[:8]
    name = pins[0].replace("==", "-")
    return platformdirs.user_cache_path("inference-patches") / f"{name}-{digest}"


def _pip_install(pins: Sequence[str], *options: str) -> None:
    print(f"Installing {pins[0]}, once. It takes a minute.", file=sys.stderr)
    pip = [sys.executable, "-m", "pip", "install", "--disable-pip-version-check", "--retries=2"]
    result = subprocess.run([*pip, "--no-deps", *options, *pins], capture_output=True, text=True)
    if result.returncode:
        print(*result.stderr.splitlines()[-_LINES_OF_A_FAILURE:], sep="\n", file=sys.stderr)
        raise SetupError(f"pip could not install {pins[0]}. Give it a network or a mirror.")


def set_aside(pins: Sequence[str]) -> Path:
    """A folder of the cache that holds these packages, to go first on a process's path."""
    folder = _folder(pins)
    try:
        if not folder.exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            with open(f"{folder}.lock", "w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not folder.exists():
                    _pip_install(pins, "--upgrade", f"--target={folder}.part")
                    os.rename(f"{folder}.part", folder)
    except OSError as error:
        raise SetupError(
            f"{pins[0]} cannot be set up in {folder}: {error.strerror}. Set XDG_CACHE_HOME to a "
            "folder that can be written."
        ) from error
    return folder


def put_first(folder: Path) -> None:
    """For this process and those that it starts."""
    sys.path.insert(0, str(folder))
    paths = [str(folder), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


def _has_the_extra() -> bool:
    requirements = metadata.requires("inference-patches") or ()
    names = (re.split(r"[^\w.-]", line)[0] for line in requirements if line.endswith('"vllm"'))
    return all(any(metadata.distributions(name=name)) for name in names)


def add_vllm() -> None:
    """Completes the `vllm` extra, unless some vLLM is there. A read-only one gets it aside."""
    if vllm_version.installed() or not _has_the_extra():
        return
    if _folder(_PINS).exists() or not os.access(packages := sysconfig.get_path("purelib"), os.W_OK):
        put_first(set_aside(_PINS))
        return
    lock = os.open(packages, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)  # pip finds nothing to do if another got here first
        _pip_install(_PINS)
    finally:
        os.close(lock)
    importlib.invalidate_caches()


def require_vllm() -> None:
    if sys.version_info < _OLDEST_PYTHON:
        raise SetupError(
            "{} needs Python {}.{} or later. Install this package with such a Python, or run "
            "`scripts/serve`, which finds one.".format(vllm_version.NAME, *_OLDEST_PYTHON)
        )
    add_vllm()
    vllm_version.require()


def aside() -> Path | None:
    """The folder from which vLLM comes, if that is not this environment."""
    return folder if str(folder := _folder(_PINS)) in sys.path else None
