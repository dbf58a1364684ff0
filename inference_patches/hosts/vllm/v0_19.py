"""The hooks into vLLM 0.19."""

from typing import Any

import torch

from inference_patches.envs import Routes
from inference_patches.hosts.vllm import admission, decoder, mends, tuning

ATTENTION_BACKEND = "inference_patches.hosts.vllm.attention.VoltaBackend"


def register(routes: Routes) -> None:
    mends.capture_the_largest_batch()
    mends.stop_while_starting()
    if routes.linear:
        from inference_patches.hosts.vllm import completeness, detection, quantization

        quantization.register()
        detection.install()
        completeness.install()
    if routes.attention:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

        # vLLM never picks a CUSTOM backend by itself, and on a V100 always picks this one.
        register_backend(AttentionBackendEnum.TRITON_ATTN, ATTENTION_BACKEND)
    if routes.decoder:
        from vllm.config import CompilationConfig

        CompilationConfig._attention_ops.extend(decoder.BATCH_OPERATORS)


def before_load(vllm_config: Any) -> None:
    # Only in a worker: importing vLLM's GDN kernels initialises CUDA.
    from vllm.v1.worker.gpu_worker import Worker

    from inference_patches.hosts.vllm import gdn, gdn_backend, peer_guard

    gdn.register()
    tuning.pin(vllm_config)
    mends.allow_one_sequence()
    if vllm_config.speculative_config:
        gdn_backend.follow_speculation()
        mends.keep_the_prompts_states()
    if vllm_config.parallel_config.tensor_parallel_size > 1 and admission.has_gpu():
        mends.allow_expandable_segments()
        peer_guard.guard(Worker)


def after_load(model: torch.nn.Module, routes: Routes, vllm_config: Any) -> None:
    from inference_patches.hosts.vllm import attention, gdn, sampling
    from inference_patches.hosts.vllm.decoder.route import route

    if routes.decoder and admission.has_gpu():
        sampling.install(torch.device("cuda", torch.cuda.current_device()))
    in_our_decoder = route(model, routes, vllm_config)
    for module in list(model.modules()):
        if isinstance(module, gdn.RoutedGatedDeltaNet):
            module.choose_routes(routes, in_our_decoder)
        elif isinstance(module, attention.Attention):
            attention.choose_route(module, routes)
