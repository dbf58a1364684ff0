"""What a plan is made from. The doctor reads it from files, and a worker from vLLM's config."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

import torch

from inference_patches.checkpoints import selection
from inference_patches.checkpoints.layout import Layout
from inference_patches.checkpoints.text_config import TextConfig
from inference_patches.envs import FeatureFlags

_DTYPES = {"float": torch.float32, "float32": torch.float32, "bfloat16": torch.bfloat16}


class Cards(Enum):
    NONE = auto()  # the references run, on a CPU
    VOLTA = auto()
    NEWER = auto()


@dataclass(frozen=True)
class EngineConfig:
    flags: FeatureFlags
    cards: Cards
    ranks: int = 1
    stages: int = 1  # of the pipeline
    dtype: torch.dtype = torch.float16
    cache_type: str = "auto"  # these three as vLLM's options spell them
    convolution_type: str = "auto"
    state_type: str = "auto"
    attention_backend: str | None = None
    speculation: str | None = None  # its method
    has_lora: bool = False
    offloads_weights: bool = False
    spreads_experts: bool = False  # by expert or data parallelism
    spreads_tokens: bool = False  # by sequence parallelism
    is_vllm_invariant: bool = False

    @classmethod
    def of(cls, flags: FeatureFlags, cards: Cards, given: Mapping[str, Any]) -> "EngineConfig":
        """From the options of `vllm serve`, by its parser's names."""
        backend = given.get("attention_backend") or given.get("attention_config", {}).get("backend")
        return cls(
            flags,
            cards,
            ranks=given.get("tensor_parallel_size", 1),
            stages=given.get("pipeline_parallel_size", 1),
            dtype=_DTYPES.get(str(given.get("dtype")).removeprefix("torch."), torch.float16),
            cache_type=given.get("kv_cache_dtype", "auto"),
            convolution_type=given.get("mamba_cache_dtype", "auto"),
            state_type=given.get("mamba_ssm_cache_dtype", "auto"),
            attention_backend=None if str(backend).lower() in ("auto", "none") else backend.upper(),
            speculation=selection.speculation_of(given).get("method"),
            has_lora=bool(given.get("enable_lora")),
            offloads_weights=bool(given.get("cpu_offload_gb") or given.get("offload_group_size")),
            spreads_experts=given.get("enable_expert_parallel")
            or given.get("data_parallel_size", 1) > 1,
            spreads_tokens=bool(given.get("enable_hc_sp")),
            is_vllm_invariant=os.environ.get("VLLM_BATCH_INVARIANT") == "1",
        )

    @property
    def has_newer_kernels(self) -> bool:
        """Whether vLLM's kernels for Turing and later can run beside our routes."""
        return self.cards is Cards.NEWER and not self.flags.in_fp16


class Heads(NamedTuple):
    """Of one attention layer, on one rank."""

    size: int
    kv_count: int
    cache_type: str
    oddity: str | None = None  # whatever else makes it more than softmax attention


@dataclass(frozen=True)
class Model:
    text: TextConfig
    layout: Layout
    has_tied_head: bool = False

    def heads(self, engine: EngineConfig) -> Heads:
        kv_heads = max(1, self.text.kv_heads // engine.ranks)
        return Heads(self.text.head_size, kv_heads, engine.cache_type)
