"""vLLM's two entry points.

vLLM only logs an error raised while importing this module, and swallows one raised by a platform
plugin. So imports are late, and whatever must stop the start is raised from `register`.
"""

from inference_patches import envs, old_torch, vllm_version
from inference_patches.hosts.vllm import api
from inference_patches.hosts.vllm.log import logger
from inference_patches.runtime import signals

PLUGIN_NAME = "inference_patches"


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


def register() -> None:
    """Called in every vLLM process, possibly more than once."""
    if notice := fork_notice():
        logger.warning(notice)
        return
    for warning in envs.stray_flag_warnings() + envs.overruled_flag_warnings():
        logger.warning(warning)
    if not any(flag.is_set() for flag in envs.VLLM_FLAGS):
        return

    from vllm.envs import environment_variables

    # vLLM hashes these into its compile-cache key, and warns about variables that are not listed.
    environment_variables.update({flag.name: flag.is_on for flag in envs.VLLM_FLAGS})
    envs.ANY_DEVICE.is_on()  # a bad value stops the start here, not in the platform plugin
    if flags := envs.feature_flags():
        vllm_version.require()  # before we import from it
        from inference_patches.hosts.vllm import hooks

        hooks.install(flags)


def platform_class() -> str | None:
    """Name our platform, if this start needs one."""
    signals.exit_on_stop()  # the first of our code that runs after `serve` has become vLLM
    if fork_notice() or vllm_version.installed() != vllm_version.VERSION:
        return None
    if flags := envs.feature_flags():
        api.before_imports()
    # On a V100 or an old torch, vLLM's own platform would fail to load before we could explain.
    is_for_volta = flags.in_fp16 or (flags and not envs.ANY_DEVICE.is_on())
    if not (is_for_volta or old_torch.is_installed()):
        return None
    import torch

    from inference_patches.hosts.vllm.platform import compiled_ops

    compiled_ops.replace()
    if torch.cuda.device_count():
        return f"{__name__}.platform.volta.VoltaPlatform"
    return f"{__name__}.platform.cpu.ReferencePlatform" if flags else None
