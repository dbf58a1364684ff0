"""The cards that a server would get: the visible ones, or V100s that a user asks about."""

import contextlib
import functools
import os
import re
from typing import NamedTuple

import pynvml
import torch

from inference_patches import envs
from inference_patches.errors import SetupError
from inference_patches.runtime import devices

_RESERVED_BYTES = 256 << 20  # torch sees 15.77 GiB of a 16 GB V100, and 31.74 of a 32 GB one


class Gpu(NamedTuple):
    name: str
    capability: tuple[int, int]
    total_bytes: int
    free_bytes: int
    island: int = 0  # of imagined cards: NVLink joins those that have the same


class Installed(NamedTuple):
    uuid: str
    name: str
    capability: tuple[int, int]


def installed() -> list[Installed]:
    """As `nvidia-smi` numbers them, whatever CUDA_VISIBLE_DEVICES says."""
    try:
        pynvml.nvmlInit()
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        questions = (
            pynvml.nvmlDeviceGetUUID,
            pynvml.nvmlDeviceGetName,
            pynvml.nvmlDeviceGetCudaComputeCapability,
        )
        return [Installed(*(ask(handle) for ask in questions)) for handle in handles]
    except pynvml.NVMLError:  # `driver` explains it
        return []


def memory_in_use(indices: list[int]) -> list[dict[str, int | str]]:
    """By every process. It opens no CUDA context, and leaves out a card that does not answer."""
    cards = []
    for index in indices:
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            name, memory = pynvml.nvmlDeviceGetName(handle), pynvml.nvmlDeviceGetMemoryInfo(handle)
            sizes = {"used_bytes": memory.used, "total_bytes": memory.total}
            cards.append({"index": index, "name": name, **sizes})
    return cards


def _index(typed: str, cards: list[Installed]) -> str:
    if not typed.startswith("GPU-"):
        return typed
    matches = [at for at, card in enumerate(cards) if card.uuid.lower().startswith(typed.lower())]
    if len(matches) != 1:
        raise SetupError(
            f"CUDA_VISIBLE_DEVICES names {typed}, which is not one card here. `nvidia-smi -L` "
            "lists them."
        )
    return str(matches[0])


@functools.cache  # a second call would see its own settings
def choose_cards() -> dict[str, str]:
    """Sets and returns the variables under which CUDA and vLLM both take the cards meant.

    CUDA numbers the fastest card first, while vLLM asks the driver by number, and takes no UUID.
    Call it before CUDA starts.
    """
    cards, typed = installed(), os.environ.get("CUDA_VISIBLE_DEVICES")
    voltas = [str(at) for at, card in enumerate(cards) if card.capability == devices.VOLTA]
    indices, settings = [], {}
    if typed and "GPU-" in typed:
        indices = [_index(word.strip(), cards) for word in typed.split(",")]
    elif typed is None and len(voltas) < len(cards) and not envs.ANY_DEVICE.is_on():
        indices = voltas
    if indices:
        settings = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": ",".join(indices)}
    elif len({card.name for card in cards}) > 1:
        settings = {"CUDA_DEVICE_ORDER": os.environ.get("CUDA_DEVICE_ORDER", "PCI_BUS_ID")}
    os.environ.update(settings)
    return settings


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


def capabilities() -> list[tuple[int, int]]:
    """Of the visible cards. Unlike `visible`, it takes no memory on them."""
    return [torch.cuda.get_device_capability(device) for device in devices.gpus()]


def imagined(typed: str) -> list[Gpu]:
    """From a count, a size and perhaps the links, such as 4x16 or 4x16:pairs."""
    pattern = r"([1-9]\d?) *[x*\N{MULTIPLICATION SIGN}] *([1-9]\d*) *(?:gi?b?)?"
    links = r"(?: *: *(nvlink|pairs|pcie))?"
    if not (parts := re.fullmatch(pattern + links, typed.strip().lower())):
        raise SetupError(
            f"--gpus takes a count and a size in GB, such as 4x16, not {typed!r}. Add :pairs or "
            ":pcie where NVLink joins only pairs of cards, or none."
        )
    count, total = int(parts[1]), (int(parts[2]) << 30) - _RESERVED_BYTES
    joined = {"pcie": 1, "pairs": 2}.get(parts[3], count)
    return [Gpu("V100", devices.VOLTA, total, total, at // joined) for at in range(count)]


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
