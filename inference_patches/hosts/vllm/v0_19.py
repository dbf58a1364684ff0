"""The hooks into vLLM 0.19, and a mend of it that a V100 needs."""

import functools
from typing import Any

import torch

from inference_patches.envs import Routes
from inference_patches.hosts.vllm import tuning

ATTENTION_BACKEND = "inference_patches.hosts.vllm.attention.VoltaBackend"


def register(routes: Routes) -> None:
    if routes.linear:
        from inference_patches.hosts.vllm import completeness, detection, quantization

        quantization.register()
        detection.install()
        completeness.install()
    if routes.attention:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

        # vLLM never picks a CUSTOM backend by itself, and on a V100 always picks this one.
        register_backend(AttentionBackendEnum.TRITON_ATTN, ATTENTION_BACKEND)


def before_load(vllm_config: Any) -> None:
    # Only in a worker: importing vLLM's GDN kernels initialises CUDA.
    from inference_patches.hosts.vllm import gdn

    gdn.register()
    tuning.pin(vllm_config)
    allow_one_sequence()


def after_load(model: torch.nn.Module, routes: Routes, vllm_config: Any) -> None:
    from inference_patches.hosts.vllm import attention, gdn

    for module in list(model.modules()):
        if isinstance(module, gdn.RoutedGatedDeltaNet):
            module.choose_routes(routes)
        elif isinstance(module, attention.Attention):
            attention.choose_route(module, routes)


@functools.cache
def allow_one_sequence() -> None:
    """Let a hybrid model start with --max-num-seqs 1 on Triton attention.

    vLLM then measures its graphs' memory on a throwaway cache of two blocks, and asserts because
    it cannot tell the block axis from the K/V axis. Triton's layout needs no change anyway.
    """
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner

    update_layout = GPUModelRunner._update_hybrid_attention_mamba_layout

    def unless_ambiguous(runner: GPUModelRunner, caches: dict[str, Any]) -> None:
        if not any(isinstance(c, torch.Tensor) and c.shape[:2] == (2, 2) for c in caches.values()):
            update_layout(runner, caches)

    GPUModelRunner._update_hybrid_attention_mamba_layout = unless_ambiguous
