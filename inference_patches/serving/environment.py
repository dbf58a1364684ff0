"""Sets up vLLM 0.35.0 beside the installed release.

It gets a light environment: the real wheel without its 10 GB of dependencies, which it borrows
from this one, whose torch has sm_70.
"""

import fcntl
import hashlib
import os
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import platformdirs

from inference_patches import releases
from inference_patches.errors import SetupError
from inference_patches.releases import V0_35, Release

_REQUIREMENTS = Path(__file__).with_name(f"vllm-{V0_35.version}.txt")
_START_UP = "import inference_patches.hosts.vllm.releases.v0_35.old_torch as old; old.fill_in()\n"
_LINES_OF_A_FAILURE = 10
_STAMP = "installed"  # written last: a folder without it is begun anew


def _pins(requirements: Path) -> list[str]:
    return [line for line in requirements.read_text().splitlines() if not line.startswith("#")]


def _holds(folder: Path, requirements: Path) -> bool:
    stamp, has_python = folder / _STAMP, (folder / "bin" / "python").exists()
    return has_python and stamp.exists() and _pins(stamp) == _pins(requirements)


def _write(file: Path, text: str) -> None:
    """Whole or not at all, since other processes may be reading."""
    if not file.exists() or file.read_text() != text:
        draft = file.with_suffix(f".{os.getpid()}")
        draft.write_text(text)
        draft.replace(file)


def _install(folder: Path, requirements: Path) -> None:
    with open(f"{folder}.lock", "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print(f"Waiting for another process, which is setting up {folder}.", file=sys.stderr)
            fcntl.flock(lock, fcntl.LOCK_EX)
        if _holds(folder, requirements):
            return
        print(
            f"Installing {requirements.stem} into {folder}, once. It takes a minute.",
            file=sys.stderr,
        )
        (folder / _STAMP).unlink(missing_ok=True)
        venv.create(folder, clear=True, symlinks=True)
        pip = [sys.executable, "-m", "pip", "--python", str(folder / "bin" / "python"), "install"]
        pip += ["--disable-pip-version-check", "--retries=2", "--no-deps", "--no-compile"]
        # pip shares the lock, so that none outlives a killed caller and writes into the next try.
        with (log := folder / "install.log").open("wb") as output:
            command = [*pip, "-r", str(requirements)]
            status = subprocess.call(
                command, stdout=output, stderr=output, pass_fds=[lock.fileno()]
            )
        if status:
            last_lines = log.read_text(errors="replace").splitlines()[-_LINES_OF_A_FAILURE:]
            print(*last_lines, sep="\n", file=sys.stderr)
            raise SetupError(f"pip could not install {requirements.stem}: its output is in {log}.")
        _write(folder / _STAMP, requirements.read_text())


def prepare(folder: Path, requirements: Path, start_up: str = "") -> Path:
    """Returns the Python of a light environment. `start_up` runs whenever that starts."""
    lenders = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    lenders += filter(os.path.isdir, site.getsitepackages())
    borrowing = "".join(f"import site; site.addsitedir({lender!r})\n" for lender in lenders)
    try:
        if not _holds(folder, requirements):
            folder.parent.mkdir(parents=True, exist_ok=True)
            _install(folder, requirements)
        (packages,) = folder.glob("lib/*/site-packages")
        _write(packages / "borrowed.pth", borrowing + start_up)
    except OSError as error:
        raise SetupError(f"{requirements.stem} cannot be set up in {folder}: {error}") from error
    return folder / "bin" / "python"


def _folder() -> Path:
    """Within a virtual environment, so that removing that removes all."""
    inside = Path(sys.prefix, _REQUIREMENTS.stem)
    is_virtual = sys.prefix != sys.base_prefix
    if _holds(inside, _REQUIREMENTS) or (is_virtual and os.access(sys.prefix, os.W_OK)):
        return inside
    lender = hashlib.sha256(os.fsencode(sysconfig.get_path("purelib"))).hexdigest()[:8]
    return platformdirs.user_cache_path("inference-patches") / f"{inside.name}-{lender}"


def is_ready(release: Release) -> bool:
    return release is releases.installed() or (
        release is V0_35 and _holds(_folder(), _REQUIREMENTS)
    )


def python_refusal(release: Release) -> str | None:
    if sys.version_info < release.oldest_python:
        return "{} needs Python {}.{} or later".format(release, *release.oldest_python)
    return None


def python(release: Release) -> Path:
    """One that has the release, which is set up if need be."""
    if release is (installed := releases.installed()):
        return Path(sys.executable)
    if release is not V0_35:
        raise SetupError(
            f"This environment has {installed} alone. For {release}, install this package with "
            "its `vllm` extra into another."
        )
    if refusal := python_refusal(release):
        raise SetupError(
            f"{refusal}. Install this package with another; in a clone, remove .venv and run "
            "`PYTHON=python3.12 scripts/serve`."
        )
    return prepare(_folder(), _REQUIREMENTS, _START_UP)
