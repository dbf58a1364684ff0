"""Where a start must write: its caches, and the memory that its ranks share."""

import os
import shutil
import tempfile
from pathlib import Path

from inference_patches.serving import planning
from inference_patches.serving.doctor.diagnosis import Diagnosis

SHARED_MEMORY = Path("/dev/shm")
_QUEUE_BYTES = 256 << 20  # vLLM wants room for a worker's queue of 240 MiB
_TRIAL = bytes(1 << 16)


def _caches(has_gpu: bool) -> dict[str, Path]:
    """By the variable that moves each."""
    home = Path(os.path.expanduser("~"))
    defaults = {"VLLM_CACHE_ROOT": Path(os.environ.get("XDG_CACHE_HOME", home / ".cache"), "vllm")}
    if has_gpu:
        defaults["TRITON_CACHE_DIR"] = Path(os.environ.get("TRITON_HOME", home), ".triton", "cache")
    return {name: Path(os.environ.get(name, path)).expanduser() for name, path in defaults.items()}


def check_caches(diagnosis: Diagnosis, has_gpu: bool) -> None:
    failures = {}
    for variable, folder in _caches(has_gpu).items():
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder) as trial:
                trial.write(_TRIAL)
        except OSError as error:
            failures[variable] = f"{folder} ({error.strerror})"
    if failures:
        diagnosis.note(
            "caches",
            "fault",
            f"The server cannot write to {' or '.join(failures.values())}. Set HOME, or "
            f"{' and '.join(failures)}, to a folder that this user can write.",
        )


def check_shared_memory(diagnosis: Diagnosis) -> None:
    options = diagnosis.effective
    ranks = options.get("tensor_parallel_size", 1) * planning.groups(options)
    if ranks == 1 and options.get("distributed_executor_backend") != "mp":
        return
    free = shutil.disk_usage(SHARED_MEMORY).free if os.access(SHARED_MEMORY, os.W_OK) else 0
    if free < _QUEUE_BYTES:
        diagnosis.note(
            "shared memory",
            "fault",
            f"The ranks need {_QUEUE_BYTES >> 20} MiB of {SHARED_MEMORY}, and {free >> 20} are "
            "free. In Docker give --ipc=host or --shm-size=2g; otherwise `mount -o "
            f"remount,size=2G {SHARED_MEMORY}`.",
        )
