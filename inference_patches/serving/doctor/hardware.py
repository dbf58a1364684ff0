"""The driver, the cards, and the links between them."""

import os
from collections import Counter
from collections.abc import Sequence

import pynvml
import torch

from inference_patches.runtime import inventory
from inference_patches.runtime.devices import VOLTA
from inference_patches.runtime.inventory import Gpu
from inference_patches.runtime.ranks import link_trial, topology
from inference_patches.serving.doctor.diagnosis import Diagnosis
from inference_patches.serving.launch import LOOPBACK

_VOLTA_DRIVERS = "A V100 needs NVIDIA's proprietary driver, of a release from 525 to 580."
_NO_P2P = {"NCCL_P2P_DISABLE": "1"}
# The fastest first.
_NCCL_SETTINGS: list[dict[str, str]] = [{}, _NO_P2P, _NO_P2P | {"NCCL_SHM_DISABLE": "1"}]


def check_driver(diagnosis: Diagnosis) -> None:
    driver = inventory.driver()
    if isinstance(driver, str):
        message = f"The NVIDIA driver does not answer ({driver}). {_VOLTA_DRIVERS}"
        diagnosis.note("driver", "warning", message)
        return
    described = "{}, for CUDA {}.{}".format(driver.version, *driver.cuda)
    if driver.cuda < (12, 0):
        diagnosis.note("driver", "fault", f"{described}, is too old. {_VOLTA_DRIVERS}")
    elif not driver.cards:
        diagnosis.note("driver", "warning", f"{described}, drives no card. {_VOLTA_DRIVERS}")
    else:
        diagnosis.note("driver", "ok", described)


def check_cards(diagnosis: Diagnosis, gpus: Sequence[Gpu]) -> None:
    kinds = Counter(f"{gpu.name} of {gpu.total_bytes / 2**30:.1f} GiB" for gpu in gpus)
    listed = ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
    capabilities = {gpu.capability for gpu in gpus}
    if not gpus:
        diagnosis.note(
            "cards",
            "warning",
            "No GPU found: the same server, hooks and packed weights run on the PyTorch "
            "references, slowly. No kernel runs. If there is one, check CUDA_VISIBLE_DEVICES.",
        )
    elif max(capabilities) < VOLTA:
        diagnosis.note("cards", "fault", f"{listed}: the kernels need a V100 or newer.")
    elif len(capabilities) > 1 and "tensor_parallel_size" not in diagnosis.given:
        message = f"{listed} are of different kinds. Choose the V100s with CUDA_VISIBLE_DEVICES."
        diagnosis.note("cards", "fault", message)
    elif VOLTA not in capabilities:
        message = f"{listed}: not V100s. The Volta kernels work here, but batches are slow."
        diagnosis.note("cards", "warning", message)
    else:
        diagnosis.note("cards", "ok", listed)


def _peer_memory_refusal(cards: Sequence[torch.device], environment: dict[str, str]) -> str | None:
    try:
        if reason := topology.refusal([topology.card(device) for device in cards]):
            return reason
    except pynvml.NVMLError as error:
        return f"the driver does not tell of NVLink ({error})"
    failure = link_trial.failure("peer memory", cards, environment)
    return failure and f"an exchange through it {failure}"


def _check_nccl(
    diagnosis: Diagnosis, cards: Sequence[torch.device], environment: dict[str, str]
) -> None:
    failures = []
    for settings in _NCCL_SETTINGS:
        if any(os.environ.get(name, value) != value for name, value in settings.items()):
            continue  # the user has chosen otherwise
        if failure := link_trial.failure("all-reduce", cards, environment | settings):
            failures.append(failure)
        elif failures:
            diagnosis.environment |= settings
            cure = " ".join(f"{name}={value}" for name, value in settings.items())
            message = f"An all-reduce {failures[0]}, and works with {cure}, which is now set."
            diagnosis.note("nccl", "warning", message)
            return
        else:
            diagnosis.note("nccl", "ok", f"an all-reduce over {len(cards)} cards is right")
            return
    diagnosis.note(
        "nccl",
        "fault",
        f"An all-reduce over {len(cards)} cards {failures[0]}, and turning off peer access and "
        "shared memory does not cure it. Unset any NCCL_ variable, turn off IOMMU and ACS in the "
        "BIOS, and in Docker give --ipc=host.",
    )


def check_links(diagnosis: Diagnosis, cards: Sequence[torch.device]) -> str | None:
    """Returns why the ranks will not use peer memory, if they will not."""
    environment = {name: os.environ.get(name, value) for name, value in LOOPBACK.items()}
    if reason := _peer_memory_refusal(cards, environment):
        diagnosis.options["disable_custom_all_reduce"] = True
        message = (
            f"Not used: {reason}. --disable-custom-all-reduce leaves it to NCCL, a bit slower."
        )
        diagnosis.note("peer memory", "warning", message)
    else:
        diagnosis.note("peer memory", "ok", "NVLink joins every pair, and an exchange is right")
    _check_nccl(diagnosis, cards, environment)
    return reason
