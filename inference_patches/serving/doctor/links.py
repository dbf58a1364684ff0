"""The links between the cards: tried where they are real, and taken on trust where imagined."""

import os
from collections.abc import Sequence

import torch

from inference_patches.runtime import devices
from inference_patches.runtime.inventory import Gpu
from inference_patches.runtime.ranks import agreement, link_trial
from inference_patches.runtime.ranks.topology import Link, Wiring
from inference_patches.serving import arguments, planning
from inference_patches.serving.doctor.diagnosis import Diagnosis
from inference_patches.serving.launch import LOOPBACK

_NO_P2P = {"NCCL_P2P_DISABLE": "1"}
# The fastest first.
_NCCL_SETTINGS: list[dict[str, str]] = [{}, _NO_P2P, _NO_P2P | {"NCCL_SHM_DISABLE": "1"}]


def _try(
    diagnosis: Diagnosis, exchange: str, cards: Sequence[torch.device], settings: dict[str, str]
) -> link_trial.Outcome:
    loopback = {name: os.environ.get(name, value) for name, value in LOOPBACK.items()}
    return link_trial.run(exchange, cards, loopback | diagnosis.environment | settings)


def _check_nccl(diagnosis: Diagnosis, cards: Sequence[torch.device]) -> None:
    failures = []
    for settings in _NCCL_SETTINGS:
        if any(os.environ.get(name, value) != value for name, value in settings.items()):
            continue  # the user has chosen otherwise
        if failure := _try(diagnosis, "collectives", cards, settings).failure:
            failures.append(failure)
        elif failures:
            diagnosis.environment |= settings
            cure = " ".join(f"{name}={value}" for name, value in settings.items())
            message = f"An exchange {failures[0]}, and works with {cure}, which is now set."
            diagnosis.note("nccl", "warning", message)
            return
        else:
            message = f"sums and gathers over {len(cards)} cards are right, also in a graph"
            diagnosis.note("nccl", "ok", message)
            return
    diagnosis.note(
        "nccl",
        "fault",
        f"An exchange over {len(cards)} cards {failures[0]}, and turning off peer access and "
        f"shared memory does not cure it. {link_trial.CURE}",
    )


def _check_peer_memory(diagnosis: Diagnosis, cards: Sequence[torch.device]) -> Wiring | str:
    failure, wiring = _try(diagnosis, "peer memory", cards, {})
    if wiring is None:
        reason = f"an exchange through it {failure}"
        message = f"Not used: {reason}. NCCL takes every all-reduce, a bit slower."
        diagnosis.note("peer memory", "warning", message)
        return reason
    if wiring.failed:
        cure = (
            "Look at `nvidia-smi nvlink -e`."
            if wiring.has_broken_nvlink
            else ("Turning off IOMMU and ACS in the BIOS may mend them.")
        )
        diagnosis.note("peer memory", "warning", f"{wiring}. {cure}")
    else:
        diagnosis.note("peer memory", "ok", f"{wiring}, and an exchange is right")
    return wiring


def check(diagnosis: Diagnosis, imagined: Sequence[Gpu] = ()) -> Wiring | str | None:
    """Returns how the ranks are joined, or why they use no peer memory. None if it is not known."""
    given, ranks = diagnosis.given, diagnosis.effective.get("tensor_parallel_size")
    if arguments.spans_machines(given):
        per_machine = (
            (ranks or 1) * given.get("pipeline_parallel_size", 1) // given.get("nnodes", 1)
        )
        return agreement.SEVERAL_MACHINES if per_machine < (ranks or 1) else None
    in_use = [] if imagined else devices.gpus()[: ranks and ranks * planning.groups(given)]
    if len(in_use) > 1 and not diagnosis.faults():
        _check_nccl(diagnosis, in_use)  # first: its cure spares ours a long trial
    if len((imagined or in_use)[:ranks]) < 2 or diagnosis.faults():
        return None
    found: Wiring | str
    if islands := [gpu.island for gpu in imagined[:ranks]]:
        found = Wiring.of(
            len(islands), lambda a, b: Link.NVLINK if islands[a] == islands[b] else Link.PCIE
        )
        diagnosis.note("peer memory", "ok", f"{found}, as --gpus says")
    else:
        found = _check_peer_memory(diagnosis, in_use[:ranks])
    if isinstance(found, str) or found != Wiring.uniform(found.ranks):
        diagnosis.options["disable_custom_all_reduce"] = True  # vLLM's own can hang over PCIe
    return found
