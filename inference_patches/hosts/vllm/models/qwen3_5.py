"""Qwen3.5's own parts: our GDN layer, and an FP32 residual where the layers stay vLLM's."""

from typing import Any

import torch
from vllm.model_executor.warmup import kernel_warmup
from vllm.models.qwen3_5.nvidia.model import Qwen3_5RMSNorm

from inference_patches.hosts.vllm import patching
from inference_patches.hosts.vllm.layers import gdn, gdn_backend
from inference_patches.ops import fused_add_rms_norm


def _norm_in_fp32(forward: Any, norm: Any, x: torch.Tensor, residual: Any = None) -> Any:
    """vLLM would round the residual to FP16 before each norm. Until it keeps that in FP32."""
    if residual is None or fused_add_rms_norm.weight_refusal(norm.weight):
        return forward(norm, x, residual)
    return fused_add_rms_norm.run(x, residual.float(), norm.weight.data, norm.variance_epsilon)


def before_load(device: torch.device) -> None:
    gdn.install()
    gdn_backend.install()
    # It expects vLLM's own norm. The kernels that remain compile in the warm-up steps.
    # Until it skips a layer that a plugin has registered.
    patching.replace(kernel_warmup, "qwen_triton_warmup", lambda *_: None, __name__)
    fused_add_rms_norm.prepare(device)
    patching.wrap(Qwen3_5RMSNorm, "forward")(_norm_in_fp32)
