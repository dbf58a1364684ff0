"""The route report: one line a rank, on which route each layer took and why."""

from collections import Counter, defaultdict
from typing import Any

import torch
from vllm.distributed import get_world_group
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
)

from inference_patches.envs import Routes
from inference_patches.hosts.vllm import logger
from inference_patches.runtime import devices, workspace


def _linear_route(layer: Any, routes: Routes) -> str:
    if hasattr(layer, "packed_format"):
        return str(layer.packed_format)
    if hasattr(layer, "packing_refusal"):
        return f"host ({layer.packing_refusal})"
    if isinstance(layer.quant_method, UnquantizedLinearMethod | UnquantizedEmbeddingMethod):
        return "host (not quantised)"
    return "host (its own format)" if routes.linear else "host (its flag is off)"


def count_routes(model: torch.nn.Module, routes: Routes) -> dict[str, Counter[str]]:
    counts: dict[str, Counter[str]] = defaultdict(Counter, linear=Counter())
    for module in model.modules():
        # vLLM builds a GDN layer's convolution as a linear, but never runs it as one.
        is_convolution = getattr(module, "prefix", "").endswith(".conv1d")
        if isinstance(module, LinearBase | ParallelLMHead) and not is_convolution:
            counts["linear"][_linear_route(module, routes)] += 1
        for kind, route in getattr(module, "routes_taken", {}).items():
            counts[kind][route] += 1
    if routes.hyper_connection and "hyper-connection" not in counts:
        counts["hyper-connection"]["in this model"] = 0
    return counts


def log(model: torch.nn.Module, routes: Routes, device: torch.device) -> None:
    parts = [
        f"{kind}: " + ", ".join(f"{count} {route}" for route, count in sorted(taken.items()))
        for kind, taken in count_routes(model, routes).items()
    ]
    storages = {p.untyped_storage().data_ptr(): p.untyped_storage() for p in model.parameters()}
    weights = sum(storage.nbytes() for storage in storages.values())
    logger.info(
        "Routes of rank %d on %s | %s | weights %.1f MiB, workspace %.1f MiB",
        get_world_group().rank,
        devices.describe(device),
        " | ".join(parts),
        weights / 2**20,
        workspace.reserved_bytes(device) / 2**20,
    )
