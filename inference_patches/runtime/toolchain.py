"""Whether the installed torch and Triton can give a V100 code."""

import os
import re
import subprocess
from importlib import util
from pathlib import Path

import torch

from inference_patches.errors import SetupError

_REINSTALL = "Install this package's `vllm` extra into a fresh environment."


def _file_of(package: str, path: str) -> Path:
    spec = util.find_spec(package)
    if not (spec and spec.origin and (file := Path(spec.origin).parent / path).is_file()):
        raise SetupError(f"{package} is missing, or lacks {path}. {_REINSTALL}")
    return file


def _output(program: Path | str, *arguments: str) -> str:
    try:
        return subprocess.run([program, *arguments], capture_output=True, text=True).stdout
    except OSError as error:
        raise SetupError(f"{program} does not run: {error.strerror}. {_REINSTALL}") from error


def require_volta_torch() -> str:
    # torch.cuda.get_arch_list() is empty on a machine with no GPU.
    built_for = getattr(torch._C, "_cuda_getArchFlags", str)() or ""
    if "sm_70" not in built_for.split():
        raise SetupError(
            f"torch {torch.__version__} has no sm_70 code; builds for CUDA 13 never do. "
            + _REINSTALL
        )
    return f"torch {torch.__version__} has sm_70 code"


def require_volta_assembler() -> str:
    """Triton's own message for an assembler without sm_70 is "internal codegen error"."""
    chosen = os.environ.get("TRITON_PTXAS_PATH", "")
    is_chosen = os.path.isfile(chosen)
    ptxas = chosen if is_chosen else _file_of("triton", "backends/nvidia/bin/ptxas")
    release = re.search(r"release ((\d+)\.\d+)", _output(ptxas, "--version"))
    if release and int(release[2]) > 12:
        fault = f"is CUDA {release[2]}'s assembler, which cannot target a V100."
        raise SetupError(
            f"TRITON_PTXAS_PATH={chosen} {fault} Unset TRITON_PTXAS_PATH, and Triton uses its own."
            if is_chosen
            else f"Triton's ptxas {fault} {_REINSTALL}"
        )
    return f"Triton's assembler is from CUDA {release[1] if release else '(unknown)'}"
