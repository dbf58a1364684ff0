"""The installed packages and the flags."""

import platform
from collections.abc import Callable
from importlib import metadata

from inference_patches import envs
from inference_patches.hosts import vllm as plugin
from inference_patches.runtime import native, toolchain
from inference_patches.serving import launch
from inference_patches.serving.doctor.diagnosis import Diagnosis


def check_plugin(diagnosis: Diagnosis) -> None:
    with diagnosis.checking("plugin"):
        launch.require_plugin()
        diagnosis.note(
            "plugin",
            "ok",
            f"inference-patches {metadata.version('inference-patches')} with kernels "
            f"{native.kernel_hash()}, vLLM {plugin.installed_version()}, "
            f"Python {platform.python_version()}",
        )


def check_flags(diagnosis: Diagnosis) -> None:
    for warning in envs.stray_flag_warnings():
        diagnosis.note("flags", "warning", warning)
    with diagnosis.checking("flags"):
        given = [f"{f.name}={f.is_on():d}" for f in envs.VLLM_FLAGS if f.is_set()]
        launch.routes()
        diagnosis.note("flags", "ok", " ".join(given) or "none set")


def check_volta_code(diagnosis: Diagnosis, is_needed: bool) -> None:
    requirements: dict[str, Callable[[], str]] = {
        "torch": toolchain.require_volta_torch,
        "vllm": toolchain.require_volta_vllm,
        "triton": toolchain.require_volta_assembler,
    }
    for check, require in requirements.items():
        with diagnosis.checking(check, "fault" if is_needed else "warning"):
            diagnosis.note(check, "ok", require())
