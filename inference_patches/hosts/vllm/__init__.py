"""vLLM's two entry points.

vLLM only logs an error raised while importing this module, and swallows one raised by a platform
plugin. So imports are late, and whatever must stop the start is raised from `register`.
"""

import logging
from importlib import metadata

from inference_patches import envs
from inference_patches.errors import SetupError

PLUGIN_NAME = "inference_patches"
FIRST_VERSION = "0.19.1"  # the last with code for a V100
NEWER_VERSION = "0.35.0"  # has Flash-Next
NO_SPECULATION = "Speculation needs a GPU, and none is visible. Drop --speculative-config."

logger = logging.getLogger("vllm.inference_patches")  # under vLLM's handler and level


def fork_notice() -> str | None:
    """Why we stay inert, if the installed vLLM is a fork that reads our flags' names itself."""
    from vllm.envs import environment_variables

    if any(
        name.startswith(envs.PREFIX) and getter.__module__ != envs.__name__
        for name, getter in environment_variables.items()
    ):
        return (
            f"This vLLM is a fork with {envs.PREFIX}* flags of its own, such as 1Cat-vLLM, so "
            "inference-patches stays inert. To use it, install it in an environment of its own."
        )
    return None


def installed_version() -> str | None:
    try:
        return metadata.version("vllm").partition("+")[0]
    except metadata.PackageNotFoundError:
        return None


def require_tested_version() -> None:
    cure = "Install this package with its `vllm` extra."
    if (version := installed_version()) is None:
        raise SetupError(f"vLLM is not installed. {cure}")
    if version not in (FIRST_VERSION, NEWER_VERSION):
        raise SetupError(
            f"inference-patches needs vLLM {FIRST_VERSION} or {NEWER_VERSION}, and vLLM {version} "
            f"is untested. {cure}"
        )


def _admit_hyper_connections(routes: envs.Routes) -> None:
    if (version := installed_version()) != NEWER_VERSION:
        cause = "has no hyper-connection models" if version == FIRST_VERSION else "is untested"
        raise SetupError(
            f"{envs.HC_FUSED.name}=1 needs vLLM {NEWER_VERSION}, and vLLM {version} {cause}. "
            f"Unset the flag, or install vllm=={NEWER_VERSION}."
        )
    if not (routes.in_fp16 or envs.ANY_DEVICE.is_on()):
        raise SetupError(
            f"Alone, {envs.HC_FUSED.name}=1 leaves the rest of the model to kernels that a V100 "
            f"lacks. Set {envs.DECODE_FUSED.name}=1 too, or for a newer GPU "
            f"{envs.ANY_DEVICE.name}=1."
        )


def register() -> None:
    """Called in every vLLM process, possibly more than once."""
    if notice := fork_notice():
        logger.warning(notice)
        return
    for warning in envs.stray_flag_warnings():
        logger.warning(warning)
    if not any(flag.is_set() for flag in envs.VLLM_FLAGS):
        return

    from vllm.envs import environment_variables

    # vLLM hashes these into its compile-cache key, and warns about variables that are not listed.
    environment_variables.update({flag.name: flag.is_on for flag in envs.VLLM_FLAGS})
    envs.ANY_DEVICE.is_on()  # a bad value stops the start here, not in the platform plugin
    if routes := envs.requested_routes():
        if routes.hyper_connection:
            _admit_hyper_connections(routes)
        if routes.in_fp16:
            require_tested_version()
        from inference_patches.hosts.vllm import hooks

        hooks.install(routes)


def _reference_platform() -> str | None:
    import torch
    from vllm.platforms import cuda_platform_plugin

    # NVML lists a card even when CUDA_VISIBLE_DEVICES hides it.
    if not envs.ANY_DEVICE.is_on() or (cuda_platform_plugin() and torch.cuda.device_count()):
        return None
    return "inference_patches.hosts.vllm.cpu.platform.ReferencePlatform"


def _volta_platform() -> str | None:
    from inference_patches.hosts.vllm.releases.v0_35 import compiled_ops

    routes = envs.requested_routes()
    # On a V100 vLLM's own platform would fail to load before `register` could say what is amiss.
    if not routes.in_fp16 and (not routes or envs.ANY_DEVICE.is_on()):
        return None
    compiled_ops.replace()
    return "inference_patches.hosts.vllm.releases.v0_35.platform.VoltaPlatform"


def platform() -> str | None:
    """Name our platform, if any: a CPU for the first release, and Volta for the newer."""
    if not any(flag.is_set() for flag in envs.VLLM_FLAGS) or fork_notice():
        return None
    choose = {FIRST_VERSION: _reference_platform, NEWER_VERSION: _volta_platform}
    return choose.get(installed_version() or "", lambda: None)()
