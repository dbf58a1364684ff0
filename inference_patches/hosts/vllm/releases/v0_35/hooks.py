"""The hooks into vLLM 0.35. With the hyper-connections alone, it keeps its own platform."""

import functools
import logging
from typing import Any

import torch

from inference_patches.envs import QUANT_LINEAR, Routes
from inference_patches.errors import SetupError
from inference_patches.hosts.vllm import FIRST_VERSION, fp16_routes, patches
from inference_patches.hosts.vllm.layers import hyper_connection
from inference_patches.hosts.vllm.patches import api

_CAST_TO_FP16 = "torch.bfloat16 into parameter with dtype torch.float16"


def register(routes: Routes) -> None:
    fp16_routes.register(routes)
    if api.is_this_process():
        from vllm.entrypoints.anthropic.serving import AnthropicServingMessages

        # It would move them to the top, so that each new one would cost the whole cached prefix.
        @patches.wrap(AnthropicServingMessages, "_should_merge_inline_system")
        def leaving_them_in_place(should_merge: Any, serving: Any, renderer: Any) -> bool:
            return not api.is_mended(renderer.renderer) and should_merge(serving, renderer)

    # It would warn of every tensor of a BF16 checkpoint.
    logging.getLogger("vllm.model_executor.models.utils").addFilter(
        lambda record: not record.getMessage().endswith(_CAST_TO_FP16)
    )


@functools.cache
def _refuse_other_experts() -> None:
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

    @RoutedExperts.register_oot
    class RefusedExperts(RoutedExperts):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            raise SetupError(
                "On a V100 this vLLM has no kernels for experts, and ours take those of Qwen's GDN "
                f"models, with {QUANT_LINEAR.name}=1. For other 16-bit ones, use vLLM "
                f"{FIRST_VERSION}."
            )


def _watch_logits() -> None:
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner
    from vllm.v1.worker.gpu.sample.sampler import Sampler
    from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

    from inference_patches.hosts.vllm.patches import overflow

    def watching(sample: Any, sampler: Any, logits: torch.Tensor, batch: Any, *rest: Any) -> Any:
        overflow.watch(logits, batch.req_ids, batch.cu_num_logits_np.tolist())
        return sample(sampler, logits, batch, *rest)

    for sampler_class in (Sampler, RejectionSampler):
        patches.wrap(sampler_class, "__call__")(watching)
    overflow.mark_outputs(GPUModelRunner)


def _keep_the_residual_in_fp32() -> None:
    """Where the layers stay vLLM's, it would round the stream to FP16 before each norm."""
    from vllm.models.qwen3_5.nvidia.model import Qwen3_5RMSNorm
    from vllm.platforms import current_platform

    from inference_patches.ops import stream_norm

    stream_norm.prepare(torch.empty(0, device=current_platform.device_type).device)

    @patches.wrap(Qwen3_5RMSNorm, "forward")
    def in_fp32(forward: Any, norm: Any, x: torch.Tensor, residual: Any = None) -> Any:
        if residual is None or stream_norm.weight_refusal(norm.weight):
            return forward(norm, x, residual)
        return stream_norm.run(x, residual.float(), norm.weight.data, norm.variance_epsilon)


def before_load(routes: Routes, vllm_config: Any) -> None:
    from vllm.v1.worker.gpu_worker import Worker

    from inference_patches.hosts.vllm.loading import shard_reading
    from inference_patches.hosts.vllm.patches import kernel_pins, peer_guard

    peer_guard.guard(Worker)
    if routes.in_fp16:
        from inference_patches.hosts.vllm.releases.v0_35 import flash_next, gdn

        gdn.register(routes)
        kernel_pins.pin_gdn_prefill()
        _refuse_other_experts()
        _watch_logits()
        _keep_the_residual_in_fp32()
        shard_reading.install_for_drafts()
        fp16_routes.before_load(routes)
        flash_next.before_load(routes, vllm_config)


def _server_refusal(vllm_config: Any) -> str | None:
    import vllm.envs

    if vllm_config.lora_config is not None:
        return "LoRA is on"
    if vllm.envs.VLLM_BATCH_INVARIANT:
        return "VLLM_BATCH_INVARIANT wants one kernel for every batch size"
    return None


def _sharding_refusal(vllm_config: Any) -> str | None:
    from vllm.models.qwen4_exp.common.hyperconnection import is_hc_sequence_parallel_enabled

    if is_hc_sequence_parallel_enabled(vllm_config):
        return "sequence parallelism gives the ranks different tokens"
    if vllm_config.parallel_config.pipeline_parallel_size > 1:
        return "a later pipeline stage would not learn of a lost rank"
    return None


def _route_hyper_connections(model: torch.nn.Module, vllm_config: Any) -> None:
    """`GatedResidual` is in no registry: its instances are rerouted once they are loaded."""
    from vllm.distributed import get_tp_group
    from vllm.models.qwen4_exp.nvidia.hyperconnection import GatedResidual

    from inference_patches.hosts.vllm.patches import peer_guard

    for module in model.modules():
        if type(module) is GatedResidual:
            hyper_connection.route(
                module,
                _server_refusal(vllm_config),
                get_tp_group().world_size,
                lambda: _sharding_refusal(vllm_config) or peer_guard.tensor_parallel_channel(),
            )


def after_load(model: torch.nn.Module, routes: Routes, vllm_config: Any) -> None:
    if routes.in_fp16:
        from inference_patches.hosts.vllm.releases.v0_35 import collectives, flash_next

        collectives.open_for(model)
        flash_next.after_load(model, routes)
        fp16_routes.after_load(model, routes, vllm_config)
    if routes.hyper_connection:
        _route_hyper_connections(model, vllm_config)
