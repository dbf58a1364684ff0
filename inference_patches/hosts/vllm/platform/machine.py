"""Checks of the machine, made before any weight loads."""

import torch
from vllm.platforms import current_platform

from inference_patches import envs
from inference_patches.errors import SetupError
from inference_patches.plan import Cards
from inference_patches.runtime.devices import VOLTA
from inference_patches.runtime.toolchain import require_volta_assembler


def has_gpu() -> bool:
    return bool(current_platform.is_cuda() and torch.cuda.device_count())


def admit_platform(flags: envs.FeatureFlags) -> None:
    if not (has_gpu() or (current_platform.device_type == "cpu" and envs.ANY_DEVICE.is_on())):
        references = f", or set {envs.ANY_DEVICE.name}=1 to run the PyTorch references on the CPU"
        way_out = references if flags.in_fp16 else ""
        raise SetupError(f"vLLM finds no NVIDIA GPU. Check `nvidia-smi`{way_out}.")
    if not has_gpu():
        from inference_patches.hosts.vllm.platform import cpu

        cpu.sleep_between_steps()


def cards() -> Cards:
    """As vLLM takes this worker's device. On our platform, any card is a V100."""
    if not has_gpu():
        return Cards.NONE
    is_volta = current_platform.get_device_capability(torch.cuda.current_device()) == VOLTA
    return Cards.VOLTA if is_volta else Cards.NEWER


def admit_worker() -> torch.device:
    """Return this worker's device."""
    if not has_gpu():
        return torch.device("cpu")
    device = torch.device("cuda", torch.cuda.current_device())
    if torch.cuda.get_device_capability(device) == VOLTA:
        require_volta_assembler()
    elif not envs.ANY_DEVICE.is_on():
        raise SetupError(
            f"{device} is a {torch.cuda.get_device_name(device)}, and the {envs.PREFIX}* routes "
            "are made for V100s. Choose those with CUDA_VISIBLE_DEVICES, unset the flags, or set "
            f"{envs.ANY_DEVICE.name}=1 to admit a newer GPU."
        )
    return device
