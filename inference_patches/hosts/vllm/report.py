"""The route report: one line a rank, on which route each layer took and why."""

import torch
from vllm.distributed import get_world_group

from inference_patches.hosts.vllm.log import logger
from inference_patches.plan import Plan, table
from inference_patches.runtime import devices, workspace


def log(model: torch.nn.Module, plan: Plan, device: torch.device) -> None:
    """Counts `routes_taken`, which whatever routes a module leaves on it."""
    taken = (pair for m in model.modules() for pair in getattr(m, "routes_taken", {}).items())
    storages = {p.untyped_storage().data_ptr(): p.untyped_storage() for p in model.parameters()}
    weights = sum(storage.nbytes() for storage in storages.values())
    logger.info(
        "Routes of rank %d on %s | %s | weights %.1f MiB, workspace %.1f MiB",
        get_world_group().rank,
        devices.describe(device),
        table.describe(table.count(taken, plan)),
        weights / 2**20,
        workspace.reserved_bytes(device) / 2**20,
    )
