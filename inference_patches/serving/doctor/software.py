"""The installed packages and the flags."""

import platform
from collections.abc import Callable, Sequence
from importlib import metadata

from inference_patches import envs, releases
from inference_patches.errors import SetupError
from inference_patches.plan import refusals
from inference_patches.runtime import native, toolchain
from inference_patches.serving import arguments, environment, launch
from inference_patches.serving.arguments import ArgumentError, CommandLine
from inference_patches.serving.choice import Choice
from inference_patches.serving.doctor.diagnosis import Diagnosis


def check_plugin(diagnosis: Diagnosis) -> None:
    with diagnosis.checking("plugin"):
        launch.require_plugin()
        diagnosis.note(
            "plugin",
            "ok",
            f"inference-patches {metadata.version('inference-patches')} with kernels "
            f"{native.kernel_hash()}, vLLM {releases.installed_version()}, "
            f"Python {platform.python_version()}",
        )


def check_flags(diagnosis: Diagnosis) -> None:
    with diagnosis.checking("flags"):
        for warning in envs.stray_flag_warnings() + envs.overruled_flag_warnings():
            diagnosis.note("flags", "warning", warning)
        given = [f"{f.name}={f.is_on():d}" for f in envs.VLLM_FLAGS if f.is_set()]
        launch.feature_flags()
        diagnosis.note("flags", "ok", " ".join(given) or "none set")


def check_release(
    diagnosis: Diagnosis, chosen: Choice, line: CommandLine, gpus: Sequence[launch.Capability]
) -> CommandLine:
    """Returns the line as that release reads it."""
    release = chosen.release
    if line.model:
        diagnosis.model["vllm"] = release.version
    if not (gpus or release.has_cpu_platform or envs.ANY_DEVICE.is_on()):
        raise SetupError(f"{release} needs a GPU, and none is visible.")
    refusals.check_flags(launch.feature_flags(), release, launch.admits_any_device(gpus))
    environment.python(release)
    try:
        line = arguments.read(release, line.words)._replace(model=line.model)
    except ArgumentError as error:
        if chosen.reason:
            raise ArgumentError(f"{error} It is the release here, since {chosen.reason}.") from None
        raise
    diagnosis.given = line.options
    diagnosis.note("host", "ok", str(chosen))
    keys = line.options.get("api_key", [])
    if keys is None or {None, "", "None"} & set(keys):  # an empty line of a --config file is "None"
        diagnosis.note("arguments", "warning", "An API key is empty, so it guards nothing.")
    return line


def check_volta_code(
    diagnosis: Diagnosis, release: releases.Release | None, is_needed: bool
) -> None:
    requirements: dict[str, Callable[[], str]] = {
        "torch": toolchain.require_volta_torch,
        "vllm": lambda: toolchain.require_volta_vllm(release and release.version),
        "triton": toolchain.require_volta_assembler,
    }
    for check, require in requirements.items():
        with diagnosis.checking(check, "fault" if is_needed else "warning"):
            diagnosis.note(check, "ok", require())
