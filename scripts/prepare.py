"""Makes .venv ready for scripts/serve and scripts/test. Runs on the machine's own Python."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import importlib.util
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
CONSTRAINTS = ROOT / "constraints" / "vllm.txt"
MINORS = (13, 12, 11)  # of the releases of Python 3 that vLLM and the pinned wheels support
INSTALL_GB, DOWNLOAD_GB = 9, 4
LINES_OF_A_FAILURE = 40
# Lines of pip and ninja, and what they mean to someone who waits.
PROGRESS = {
    r"Downloading (?:\S*/)?([^-]+)-\S+ \((\d{3,}\.\d MB|[\d.]+ GB)\)": r"downloading \1, \2",
    r"Building editable for \S+ \(pyproject.toml\): started": "compiling the kernels",
    r"\[(\d+)/(\d+)\] (?:Generating|Building|Linking)": r"compiled \1 of \2",
    r"Installing collected packages": "unpacking",
}


def free_gb(folder: Path) -> float:
    return shutil.disk_usage(folder).free / 1e9


def find_python() -> str | None:
    """One that vLLM supports. Each is tried, since a version manager's shim may lead nowhere."""
    found = filter(None, (shutil.which(f"python3.{minor}") for minor in MINORS))
    trial = ["-c", "import ensurepip"]
    runs = (p for p in found if not subprocess.run([p, *trial], capture_output=True).returncode)
    return next(runs, None)


def is_reusable() -> bool:
    """Whether .venv is there, and of a Python that vLLM supports."""
    return any((VENV / "lib" / f"python3.{m}" / "site-packages" / "torch").exists() for m in MINORS)


def machine_problems() -> list[str]:
    """Everything that would make the install fail late, each with its cure."""
    version = "python{}.{}".format(*sys.version_info)
    problems = []
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        problems.append("The torch with V100 code needs Linux on x86-64.")
    if sys.version_info[1] not in MINORS:
        problems.append(
            f"vLLM needs Python 3.11 to 3.13, and this is {version}. Get one, as with `apt install "
            "python3.11-venv python3.11-dev` or `uv python install 3.12`, and run this again. If "
            "it is not on the PATH, name it: `PYTHON=/path/to/python3.12 scripts/serve`."
        )
        version = "python3.11"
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


def pip_install(step: str, *arguments: str) -> None:
    """Shows the step and its progress. pip's output goes to a file, whose end a failure shows."""
    pip = [str(VENV / "bin" / "python"), "-m", "pip", "install", "--disable-pip-version-check"]
    command = [*pip, "--verbose", "-c", str(CONSTRAINTS), *arguments]  # which shows the build
    log, started = VENV / "install.log", time.monotonic()
    print(step, file=sys.stderr)
    with log.open("wb", buffering=0) as output:
        child = subprocess.Popen(
            command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        for line in child.stdout or ():
            output.write(line)
            for pattern, progress in PROGRESS.items():
                if found := re.match(pattern, line.decode(errors="replace").strip()):
                    print(f"      {found.expand(progress)}", file=sys.stderr)
        status = child.wait()
    seconds = time.monotonic() - started
    print(f"      {'failed' if status else 'done'} after {seconds:.0f} s", file=sys.stderr)
    if status:
        last_lines = log.read_text(errors="replace").splitlines()[-LINES_OF_A_FAILURE:]
        cure = f"pip's whole output is in {log}. Running this again resumes the install."
        sys.exit("\n".join(["", *last_lines, "", cure]))


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Two installs into one .venv would spoil it."""
    with (ROOT / ".venv.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print(f"Waiting for another process, which is setting up {VENV}.", file=sys.stderr)
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def main(extras: list[str]) -> None:
    # An editable install lists the package's modules, so a new module needs it redone too.
    sources = [ROOT / "pyproject.toml", ROOT / "CMakeLists.txt", CONSTRAINTS]
    sources += [file for file in ROOT.glob("csrc/**/*") if file.is_file()]
    state = digest(sources, list(ROOT.glob("inference_patches/**/*.py")))
    stamps = [VENV / f"installed-{extra}" for extra in extras]

    def is_current() -> bool:
        return all(stamp.exists() and stamp.read_text() == state for stamp in stamps)

    if is_current():
        return
    if not is_reusable() and sys.version_info[1] not in MINORS and (python := find_python()):
        print(f"vLLM needs another Python, so this takes {python}.", file=sys.stderr)
        sys.exit(subprocess.call([python, __file__, *extras]))
    with alone():
        if not is_current():
            install(extras)
            for stamp in stamps:
                stamp.write_text(state)


def install(extras: list[str]) -> None:
    if not is_reusable():
        if problems := machine_problems():
            sys.exit("\n".join(["This machine is not ready:", *(f"- {p}" for p in problems)]))
        print(
            f"Installing vLLM, PyTorch and the kernels into {VENV}: {DOWNLOAD_GB} GB to download, "
            f"{INSTALL_GB} GB on disk, five to ten minutes. This happens once. "
            f"`tail -f {VENV / 'install.log'}` shows more.",
            file=sys.stderr,
            flush=True,
        )
        subprocess.run([sys.executable, "-m", "venv", "--clear", str(VENV)], cwd=ROOT, check=True)
    # The build's tools stay in .venv, so that a rebuild compiles only what changed.
    build_tools = ("scikit-build-core", "pybind11", "apache-tvm-ffi", "cmake", "ninja")
    compiler = "nvidia-cuda-nvrtc-cu12", "nvidia-cuda-runtime-cu12"
    pip_install("[1/3] The build's tools", *build_tools, *compiler)
    package = f".[{','.join(extras)}]"
    pip_install("[2/3] PyTorch, and compiling the kernels", "--no-build-isolation", "-e", package)
    source = (ROOT / "inference_patches" / "vllm_version.py").read_text()
    (version,) = re.findall(r'^VERSION = "(.*)"', source, re.MULTILINE)
    pip_install("[3/3] vLLM", "--no-deps", f"vllm=={version}")


if __name__ == "__main__":
    main(sys.argv[1:])
