"""Checks of the machine and the server's settings, made before any weight loads."""

from typing import Any

import torch
from vllm.platforms import current_platform

from inference_patches import envs
from inference_patches.errors import SetupError
from inference_patches.hosts.vllm import patching
from inference_patches.hosts.vllm.log import logger
from inference_patches.hosts.vllm.releases import adapter
from inference_patches.plan import Cards, refusals
from inference_patches.runtime.devices import VOLTA
from inference_patches.runtime.toolchain import require_volta_assembler


def has_gpu() -> bool:
    return bool(current_platform.is_cuda() and torch.cuda.device_count())


def admit_platform(flags: envs.FeatureFlags) -> None:
    if not (has_gpu() or (current_platform.device_type == "cpu" and envs.ANY_DEVICE.is_on())):
        references = f", or set {envs.ANY_DEVICE.name}=1 to run the PyTorch references on the CPU"
        way_out = references if flags.in_fp16 else ""
        raise SetupError(f"vLLM finds no NVIDIA GPU. Check `nvidia-smi`{way_out}.")
    if flags.in_fp16 and envs.ANY_DEVICE.is_on():
        # As on a V100, `--dtype auto` then turns a BF16 checkpoint into FP16.
        dtypes = [torch.float16, torch.float32]
        patching.replace(type(current_platform), "supported_dtypes", dtypes, __name__)


def is_volta() -> bool:
    """Whether vLLM takes this worker's device for a V100."""
    if not current_platform.is_cuda():
        return False
    return bool(current_platform.get_device_capability(torch.cuda.current_device()) == VOLTA)


def lacks_newer_kernels() -> bool:
    """Whether vLLM's kernels for Turing and later are out of reach. Does not initialise CUDA."""
    capability = current_platform.get_device_capability() if current_platform.is_cuda() else None
    return capability is None or capability <= VOLTA


def cards() -> Cards:
    if not has_gpu():
        return Cards.NONE
    return Cards.VOLTA if is_volta() else Cards.NEWER


def admit_speculation(speculative_config: object) -> None:
    refusals.check_speculation(bool(speculative_config), current_platform.is_cuda())


def admit_worker(vllm_config: Any) -> torch.device:
    """Return this worker's device."""
    if (
        vllm_config.speculative_config
        and vllm_config.cache_config.enable_prefix_caching
        and vllm_config.model_config.is_hybrid
        and not adapter().release.caches_prefixes_with_drafts
    ):
        logger.warning(
            "Speculation together with prefix caching has corrupted the output of GDN models in "
            "vLLM. Turn one of the two off."
        )
    if not current_platform.is_cuda():
        return torch.device("cpu")

    device = torch.device("cuda", torch.cuda.current_device())
    if is_volta():
        require_volta_assembler()
    elif not envs.ANY_DEVICE.is_on():
        raise SetupError(
            f"{device} is a {torch.cuda.get_device_name(device)}, and the {envs.PREFIX}* routes "
            "are made for V100s. Choose those with CUDA_VISIBLE_DEVICES, unset the flags, or set "
            f"{envs.ANY_DEVICE.name}=1 to admit a newer GPU."
        )
    return device
