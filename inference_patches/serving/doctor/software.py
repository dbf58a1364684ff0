"""The installed packages and the flags."""

import os
import platform
from collections.abc import Callable, Sequence
from importlib import metadata

from inference_patches import envs, old_torch, vllm_version
from inference_patches.plan import refusals
from inference_patches.runtime import native, toolchain
from inference_patches.serving import arguments, launch
from inference_patches.serving.arguments import CommandLine
from inference_patches.serving.doctor.diagnosis import Diagnosis


def check_plugin(diagnosis: Diagnosis) -> None:
    with diagnosis.checking("plugin"):
        launch.require_plugin()
        diagnosis.note(
            "plugin",
            "ok",
            f"inference-patches {metadata.version('inference-patches')} with kernels "
            f"{native.kernel_hash()}, {vllm_version.NAME}, "
            f"Python {platform.python_version()}",
        )


def check_flags(diagnosis: Diagnosis) -> None:
    with diagnosis.checking("flags"):
        for warning in envs.stray_flag_warnings() + envs.overruled_flag_warnings():
            diagnosis.note("flags", "warning", warning)
        given = [f"{f.name}={f.is_on():d}" for f in envs.VLLM_FLAGS if f.is_set()]
        launch.feature_flags()
        diagnosis.note("flags", "ok", " ".join(given) or "none set")


def check_arguments(
    diagnosis: Diagnosis, model: str | None, words: Sequence[str], gpus: Sequence[launch.Capability]
) -> CommandLine:
    if model:
        diagnosis.model["vllm"] = vllm_version.VERSION
    line, flags = arguments.read(words)._replace(model=model), launch.feature_flags()
    if (token := line.options.get("hf_token")) and isinstance(token, str):
        os.environ["HF_TOKEN"] = token  # the checks read a gated model too
    refusals.check_flags(flags, launch.admits_any_device(gpus))
    if flags.in_fp16 or old_torch.is_installed():
        refusals.check_routes(flags)
        refusals.check_options(line.options)
        refusals.check_compilation(line.options.get("compilation_config", {}).get("mode"))
    diagnosis.given = line.options
    diagnosis.note("host", "ok", vllm_version.NAME)
    keys = line.options.get("api_key", [])
    if keys is None or {None, "", "None"} & set(keys):  # an empty line of a --config file is "None"
        diagnosis.note("arguments", "warning", "An API key is empty, so it guards nothing.")
    return line


def check_volta_code(diagnosis: Diagnosis, is_needed: bool) -> None:
    requirements: dict[str, Callable[[], str]] = {
        "torch": toolchain.require_volta_torch,
        "vllm": lambda: "none of its compiled libraries is loaded",
        "triton": toolchain.require_volta_assembler,
    }
    for check, require in requirements.items():
        with diagnosis.checking(check, "fault" if is_needed else "warning"):
            diagnosis.note(check, "ok", require())
