"""The cards that a server would get: the visible ones, or V100s that a user asks about."""

import re
from typing import NamedTuple

import pynvml
import torch

from inference_patches.errors import SetupError
from inference_patches.runtime import devices

_RESERVED_BYTES = 256 << 20  # torch sees 15.77 GiB of a 16 GB V100, and 31.74 of a 32 GB one


class Gpu(NamedTuple):
    name: str
    capability: tuple[int, int]
    total_bytes: int
    free_bytes: int


def visible() -> list[Gpu]:
    gpus = []
    for device in devices.gpus():
        try:
            free, total = torch.cuda.mem_get_info(device)
        except RuntimeError as error:
            raise SetupError(
                f"{device} cannot be opened: {str(error).splitlines()[0]}. Look at `nvidia-smi`, "
                "and end what holds the card or leave it out of CUDA_VISIBLE_DEVICES."
            ) from error
        capability = torch.cuda.get_device_capability(device)
        gpus.append(Gpu(torch.cuda.get_device_name(device), capability, total, free))
    return gpus


def imagined(typed: str) -> list[Gpu]:
    """From a count and a size, such as 4x16."""
    pattern = r"([1-9]\d?) *[x*\N{MULTIPLICATION SIGN}] *([1-9]\d*) *(?:gi?b?)?"
    if not (parts := re.fullmatch(pattern, typed.strip().lower())):
        raise SetupError(f"--gpus takes a count and a size in GB, such as 4x16, not {typed!r}.")
    total = (int(parts[2]) << 30) - _RESERVED_BYTES
    return [Gpu("V100", devices.VOLTA, total, total)] * int(parts[1])


class Driver(NamedTuple):
    version: str
    cuda: tuple[int, int]
    cards: int  # whatever CUDA_VISIBLE_DEVICES says


def driver() -> Driver | str:
    """The driver, or why it does not answer."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        return str(error)
    try:
        major, minor = divmod(pynvml.nvmlSystemGetCudaDriverVersion() // 10, 100)
        return Driver(
            pynvml.nvmlSystemGetDriverVersion(), (major, minor), pynvml.nvmlDeviceGetCount()
        )
    finally:
        pynvml.nvmlShutdown()
