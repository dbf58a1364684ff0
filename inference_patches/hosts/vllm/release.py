"""How the two vLLM releases differ for our shared hooks. Nothing is imported before its use."""

import pkgutil
from collections.abc import Mapping
from typing import Any

from inference_patches.hosts.vllm import FIRST_VERSION, installed_version

_IS_FIRST = installed_version() == FIRST_VERSION  # once: it reads the disk, and every layer asks
_LAYERS, _NEXT = "vllm.model_executor.layers", "vllm.model_executor.models.qwen3_next"
_QWEN = "vllm.models.qwen3_5.nvidia.model"

# In 0.19.1, and in 0.35.0.
PLACES = {
    "hooks": (
        "inference_patches.hosts.vllm.releases.v0_19.hooks",
        "inference_patches.hosts.vllm.releases.v0_35.hooks",
    ),
    "launcher": ("vllm.entrypoints.launcher", "vllm.entrypoints.launchers.launcher"),
    "key check": (
        "vllm.entrypoints.openai.server_utils",
        "vllm.entrypoints.serve.middleware.authenticate",
    ),
    "generation error": (
        "vllm.entrypoints.openai.engine.protocol:GenerationError",
        "vllm.exceptions:GenerationError",
    ),
    "GDN layer": (
        f"{_LAYERS}.mamba.gdn_linear_attn:GatedDeltaNetAttention",
        f"{_LAYERS}.mamba.gdn.qwen_gdn_linear_attn:QwenGatedDeltaNetAttention",
    ),
    "GDN kernels": (f"{_LAYERS}.fla.ops", "vllm.third_party.flash_linear_attention.ops"),
    "decoder layer": (f"{_NEXT}:Qwen3NextDecoderLayer", f"{_QWEN}:Qwen3_5DecoderLayer"),
    "decoder norm": (f"{_LAYERS}.layernorm:GemmaRMSNorm", f"{_QWEN}:Qwen3_5RMSNorm"),
    "experts": (f"{_NEXT}:SharedFusedMoE", f"{_NEXT}:FusedMoEFactory"),
}
# Of the attention metadata, on the CPU. The newer's bound is exact for a prompt.
CPU_LENGTHS = "_seq_lens_cpu" if _IS_FIRST else "seq_lens_cpu_upper_bound"
UTILIZATION = 0.9  # of a card by default: the first release's, which our platform gives the newer


def is_first() -> bool:
    return _IS_FIRST


def keeps_its_kernels() -> bool:
    """Whether its compiled libraries load beside our FP16 routes, to take what those leave."""
    return is_first()


def caches_gdn_prefixes_by_default() -> bool:
    return not is_first()


def is_newer_only(config: Mapping[str, Any]) -> bool:
    """Whether the first release lacks this config's architecture."""
    return any(str(name).startswith("Qwen4Exp") for name in config.get("architectures") or ())


def place(what: str) -> str:
    return PLACES[what][not is_first()]


def find(what: str) -> Any:
    return pkgutil.resolve_name(place(what))
