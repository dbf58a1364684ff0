"""The hooks of the FP16 routes that both releases take as they are."""

from typing import Any

import torch

from inference_patches.envs import Routes
from inference_patches.hosts.vllm import machine
from inference_patches.hosts.vllm.releases.v0_19 import fixes

ATTENTION_BACKEND = "inference_patches.hosts.vllm.layers.attention.VoltaBackend"


def register(routes: Routes) -> None:
    fixes.stop_with_streams_open()
    if routes.in_fp16:
        from inference_patches.hosts.vllm.loading import config_checks, shard_reading
        from inference_patches.hosts.vllm.patches import overflow

        config_checks.check_before_loading()
        shard_reading.install()
        overflow.end_overflowed_requests()
    if routes.linear:
        from inference_patches.hosts.vllm.loading import completeness, quantization

        quantization.register()
        config_checks.install()
        completeness.install()
    if routes.attention:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

        # vLLM never picks a CUSTOM backend by itself, and on a V100 always picks this one.
        register_backend(AttentionBackendEnum.TRITON_ATTN, ATTENTION_BACKEND)


def before_load(routes: Routes) -> None:
    if routes.linear:
        from inference_patches.hosts.vllm.layers.experts import block

        block.install()


def _hand_on_the_residual_whole(model: Any) -> None:
    """These layers keep it in FP32, and a later pipeline stage would take it in FP16."""
    from inference_patches.hosts.vllm.layers.decoder.contract import layers_of

    make = getattr(model, "make_empty_intermediate_tensors", None)
    if make is None or not any(map(layers_of, model.modules())):
        return

    def with_fp32_residual(*args: Any, **kwargs: Any) -> Any:
        buffers = make(*args, **kwargs)
        buffers["residual"] = buffers["residual"].float()
        return buffers

    model.make_empty_intermediate_tensors = with_fp32_residual


def after_load(model: torch.nn.Module, routes: Routes, vllm_config: Any) -> None:
    from inference_patches.hosts.vllm.layers import attention, gdn, sampling
    from inference_patches.hosts.vllm.layers.decoder.route import route
    from inference_patches.hosts.vllm.layers.experts import block

    if routes.decoder and machine.has_gpu():
        sampling.install(torch.device("cuda", torch.cuda.current_device()))
    _hand_on_the_residual_whole(model)
    has_our_experts = block.finish_all(model)
    in_our_decoder = route(model, routes, vllm_config)
    for module in list(model.modules()):
        if isinstance(module, gdn.RoutedGatedDeltaNet):
            module.choose_routes(routes, in_our_decoder or (has_our_experts and routes.decoder))
        elif isinstance(module, attention.Attention):
            attention.choose_route(module, routes)
