"""Mends of vLLM 0.19 that a V100 needs."""

import functools
from typing import Any

import torch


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
