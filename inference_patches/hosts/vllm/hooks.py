"""Puts the requested routes into vLLM, through its registries wherever it has one."""

import functools
from collections.abc import Callable
from importlib import metadata
from typing import Any

import torch
import vllm.envs
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader import BaseModelLoader

from inference_patches.envs import Routes
from inference_patches.hosts.vllm import admission, loopback, report, tuning, v0_19
from inference_patches.hosts.vllm.quantization import PackedTensorsConfig, QuantizableLMHead
from inference_patches.runtime import native


@functools.cache  # the registries assert on a second registration
def install(routes: Routes) -> None:
    needed = {
        "linear": routes.linear,
        "gated_norm": routes.one_pass_norm,
        "gdn_projection": routes.fused_projection,
    }
    for operator in filter(needed.get, needed):
        native.require(operator)
    admission.admit_platform()
    loopback.confine_rendezvous()

    # Code inside custom ops is not traced, so the compile cache would not see it change.
    build = f"{metadata.version('inference-patches')}+{native.kernel_hash()}"
    vllm.envs.environment_variables["INFERENCE_PATCHES_BUILD"] = lambda: build

    if routes.linear:
        register_quantization_config("compressed-tensors")(PackedTensorsConfig)
        ParallelLMHead.register_oot(QuantizableLMHead)
    # No registry offers a call before the model is built or after all its weights are in.
    for loader in (BaseModelLoader, *BaseModelLoader.__subclasses__()):
        if "load_model" in vars(loader):
            loader.load_model = _with_routes(loader.load_model, routes)


def _with_routes(
    load_model: Callable[..., torch.nn.Module], routes: Routes
) -> Callable[..., torch.nn.Module]:
    @functools.wraps(load_model)
    def load_with_routes(
        loader: BaseModelLoader, vllm_config: Any, *args: Any, **kwargs: Any
    ) -> torch.nn.Module:
        # Only in a worker: importing vLLM's GDN kernels initialises CUDA.
        from inference_patches.hosts.vllm import gdn

        gdn.register()
        device = admission.admit_worker(vllm_config)
        tuning.pin(vllm_config)
        v0_19.allow_one_sequence()
        model = load_model(loader, vllm_config, *args, **kwargs)
        for module in list(model.modules()):
            if isinstance(module, gdn.RoutedGatedDeltaNet):
                module.choose_routes(routes)
        report.log(model, routes, device)
        return model

    return load_with_routes
