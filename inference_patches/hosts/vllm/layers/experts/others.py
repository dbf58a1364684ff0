"""Stops a model whose experts stay vLLM's, before they reach for its compiled kernels."""

import functools
from typing import Any

from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from inference_patches.errors import SetupError
from inference_patches.plan import refusals


class RefusedExperts(RoutedExperts):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise SetupError(refusals.NO_EXPERTS)


@functools.cache
def refuse() -> None:
    RoutedExperts.register_oot(RefusedExperts)
