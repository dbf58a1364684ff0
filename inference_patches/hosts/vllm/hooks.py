"""The one list of what is installed into vLLM, in order. Its registries come before any patch."""

import functools
from typing import Any

import torch
from vllm.model_executor.model_loader import BaseModelLoader

from inference_patches import envs
from inference_patches.hosts.vllm import api, patching, report
from inference_patches.hosts.vllm.engine import children, config_file, loopback
from inference_patches.hosts.vllm.planning import plan_of
from inference_patches.hosts.vllm.platform import machine
from inference_patches.plan import refusals
from inference_patches.runtime import native


def _require_operators(flags: envs.FeatureFlags) -> None:
    needed = {
        "linear": flags.linear,
        **dict.fromkeys(("row_maxima", "drafts"), flags.in_fp16),
        "gated_norm": flags.one_pass_norm,
        "gdn_projection": flags.fused_projection or flags.linear,
        "attention": flags.attention,
        "gdn_core": flags.attention,
        **dict.fromkeys(("fused_add_rms_norm", "act_and_mul", "rotary"), flags.decoder),
        **dict.fromkeys(("top_k_top_p", "indexer"), flags.decoder),
        "hc": flags.hyper_connection,
        **dict.fromkeys(("moe", "all_reduce", "all_gather"), flags.linear),
        "sum2": flags.hyper_connection or flags.linear,
    }
    for operator in filter(needed.get, needed):
        native.require(operator)


def _register(flags: envs.FeatureFlags) -> None:
    """These import on use, since each takes a part of vLLM that other starts can do without."""
    if flags.in_fp16:
        from inference_patches.hosts.vllm import cache
        from inference_patches.hosts.vllm.engine import overflow
        from inference_patches.hosts.vllm.loading import config_checks, shard_reading
        from inference_patches.hosts.vllm.speculation import acceptance, adaptive, options

        config_checks.check_before_loading()
        shard_reading.install()
        overflow.end_overflowed_requests()
        cache.install()
        acceptance.watch()
        options.install()
        adaptive.install()
    if flags.linear:
        from inference_patches.hosts.vllm.loading import completeness, quantization

        quantization.register()
        config_checks.install()
        completeness.install()
    if flags.attention or not machine.has_gpu():
        from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

        # vLLM never picks a CUSTOM backend by itself, and on a V100 always picks this one.
        ours = "inference_patches.hosts.vllm.layers.attention.VoltaBackend"
        register_backend(AttentionBackendEnum.TRITON_ATTN, ours)


def _load_with_routes(
    load_model: Any, loader: Any, vllm_config: Any, model_config: Any, *args: Any, **kwargs: Any
) -> torch.nn.Module:
    # Only in a worker: importing vLLM's GDN kernels initialises CUDA.
    from inference_patches.hosts.vllm import routing
    from inference_patches.hosts.vllm.layers import embedding
    from inference_patches.hosts.vllm.loading import lora
    from inference_patches.hosts.vllm.platform import prefill_graphs

    device, plan = machine.admit_worker(), plan_of(vllm_config, model_config)
    refusals.check(plan)
    routing.before_load(plan, vllm_config, device)
    model: torch.nn.Module = load_model(loader, vllm_config, model_config, *args, **kwargs)
    plan = routing.after_load(model, plan, device)
    is_target = model_config is vllm_config.model_config  # whose embedding a draft borrows
    if is_target and plan.engine.flags.host_embedding:
        embedding.route(model, plan)
    if is_target and plan.engine.flags.decoder:
        prefill_graphs.install(plan)
    if is_target and plan.engine.has_lora:
        lora.refuse_idle_adapters()
    report.log(model, plan, device)
    return model


@functools.cache  # the registries assert on a second registration
def install(flags: envs.FeatureFlags) -> None:
    refusals.check_flags(flags, envs.ANY_DEVICE.is_on())
    _require_operators(flags)
    machine.admit_platform(flags)
    loopback.confine_rendezvous()
    children.end_with_their_parent()
    config_file.install()
    api.install()
    _register(flags)
    # Until a registry offers a call before the model is built, and one after its weights are in.
    for loader in (BaseModelLoader, *BaseModelLoader.__subclasses__()):
        if "load_model" in vars(loader):
            patching.wrap(loader, "load_model")(_load_with_routes)
