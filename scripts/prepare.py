"""Makes .venv ready for scripts/serve and scripts/test. Runs on the machine's own Python."""

from __future__ import annotations

import hashlib
import importlib.util
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
CONSTRAINTS = ROOT / "constraints" / "vllm-0.19.txt"
INSTALL_GB, DOWNLOAD_GB = 11, 5


def free_gb(folder: Path) -> float:
    return shutil.disk_usage(folder).free / 1e9


def machine_problems() -> list[str]:
    """Everything that would make the install fail late, each with its cure."""
    version = "python{}.{}".format(*sys.version_info)
    problems = []
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        problems.append("vLLM's wheel with V100 code needs Linux on x86-64.")
    if not (3, 10) <= sys.version_info[:2] <= (3, 13):
        problems.append(
            f"vLLM needs Python 3.10 to 3.13, and this is {version}. Choose another, as in "
            "`PYTHON=python3.12 scripts/serve`."
        )
    if not importlib.util.find_spec("ensurepip"):
        problems.append(f"Python cannot make environments: `apt install {version}-venv`.")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        problems.append(f"Python's headers are missing: `apt install {version}-dev`.")
    if not shutil.which("g++"):
        problems.append("g++ is missing: `apt install g++`.")
    scratch = Path(tempfile.gettempdir())
    is_one_disk = scratch.stat().st_dev == ROOT.stat().st_dev
    needed = INSTALL_GB + DOWNLOAD_GB if is_one_disk else INSTALL_GB
    if free_gb(ROOT) < needed:
        problems.append(f"{ROOT} has {free_gb(ROOT):.0f} GB free, and needs {needed}.")
    elif free_gb(scratch) < DOWNLOAD_GB:
        problems.append(f"{scratch} has no room for {DOWNLOAD_GB} GB of downloads: set TMPDIR.")
    return problems


def digest(files: list[Path], names: list[Path]) -> str:
    """Of the contents of `files`, and of `names`."""
    parts = [file.read_bytes() for file in sorted(files)] + sorted(map(os.fsencode, names))
    return hashlib.sha256(b"\0".join(parts)).hexdigest()


def pip_install(*arguments: str) -> None:
    pip = [str(VENV / "bin" / "python"), "-m", "pip", "install", "--disable-pip-version-check"]
    if subprocess.call([*pip, "-c", str(CONSTRAINTS), *arguments], cwd=ROOT, stdout=sys.stderr):
        sys.exit("The install failed: see pip's message above. Running this again resumes it.")


def main(extras: list[str]) -> None:
    # An editable install lists the package's modules, so a new module needs it redone too.
    sources = [ROOT / "pyproject.toml", ROOT / "CMakeLists.txt", CONSTRAINTS]
    sources += [file for file in ROOT.glob("csrc/**/*") if file.is_file()]
    state = digest(sources, list(ROOT.glob("inference_patches/**/*.py")))
    stamps = [VENV / f"installed-{extra}" for extra in extras]
    if all(stamp.exists() and stamp.read_text() == state for stamp in stamps):
        return

    if not any(VENV.glob("lib/*/site-packages/vllm")):
        if problems := machine_problems():
            sys.exit("\n".join(["This machine is not ready:", *(f"- {p}" for p in problems)]))
        print(
            f"Installing vLLM, PyTorch and the kernels into {VENV}: {DOWNLOAD_GB} GB to download, "
            f"{INSTALL_GB} GB on disk, five to ten minutes. This happens once.",
            file=sys.stderr,
            flush=True,
        )
        subprocess.run([sys.executable, "-m", "venv", str(VENV)], check=True)
    # The build's tools stay in .venv, so that a rebuild compiles only what changed.
    build_tools = ("scikit-build-core", "pybind11", "cmake", "ninja")
    pip_install("-q", *build_tools, "nvidia-cuda-nvrtc-cu12", "nvidia-cuda-runtime-cu12")
    quiet = ["-q"] if any(VENV.glob("installed-*")) else []
    pip_install(*quiet, "--no-build-isolation", "-e", f".[{','.join(extras)}]")
    for stamp in stamps:
        stamp.write_text(state)


if __name__ == "__main__":
    main(sys.argv[1:])
