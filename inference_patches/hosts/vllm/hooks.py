"""Puts the requested routes into vLLM, through its registries wherever it has one.

Each vLLM version's module has `register`, for every process, and `before_load` and `after_load`,
for workers.
"""

import functools
from collections.abc import Callable
from importlib import metadata
from types import ModuleType
from typing import Any

import torch
import vllm.envs
from vllm.model_executor.model_loader import BaseModelLoader

from inference_patches.envs import Routes
from inference_patches.hosts.vllm import machine, release, report
from inference_patches.hosts.vllm.patches import api, loopback
from inference_patches.runtime import native


@functools.cache  # the registries assert on a second registration
def install(routes: Routes) -> None:
    needed = {
        "linear": routes.linear,
        "gated_norm": routes.one_pass_norm,
        "gdn_projection": routes.fused_projection,
        "attention": routes.attention,
        "gdn_core": routes.attention,
        **dict.fromkeys(("stream_norm", "gated_product", "rotary"), routes.decoder),
        **dict.fromkeys(("all_reduce", "truncation", "indexer"), routes.decoder),
        "hc": routes.hyper_connection,
        "moe": routes.linear,
        "sum2": routes.hyper_connection or routes.linear,
    }
    for operator in filter(needed.get, needed):
        native.require(operator)
    machine.admit_platform(routes)
    loopback.confine_rendezvous()

    # Code inside custom ops is not traced, so the compile cache would not see it change.
    build = f"{metadata.version('inference-patches')}+{native.kernel_hash()}"
    vllm.envs.environment_variables["INFERENCE_PATCHES_BUILD"] = lambda: build

    api.install()
    host = release.find("hooks")
    host.register(routes)
    # No registry offers a call before the model is built or after all its weights are in.
    for loader in (BaseModelLoader, *BaseModelLoader.__subclasses__()):
        if "load_model" in vars(loader):
            loader.load_model = _with_routes(loader.load_model, routes, host)


def _with_routes(
    load_model: Callable[..., torch.nn.Module], routes: Routes, host: ModuleType
) -> Callable[..., torch.nn.Module]:
    @functools.wraps(load_model)
    def load_with_routes(
        loader: BaseModelLoader, vllm_config: Any, *args: Any, **kwargs: Any
    ) -> torch.nn.Module:
        device = machine.admit_worker(vllm_config)
        host.before_load(routes, vllm_config)
        model = load_model(loader, vllm_config, *args, **kwargs)
        host.after_load(model, routes, vllm_config)
        report.log(model, routes, device)
        return model

    return load_with_routes
