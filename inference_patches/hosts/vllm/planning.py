"""The plan for the model that a worker loads, from vLLM's own config."""

from typing import Any

from inference_patches import envs
from inference_patches.checkpoints import declaration
from inference_patches.checkpoints.layout import Layout
from inference_patches.checkpoints.text_config import TextConfig
from inference_patches.hosts.vllm.platform import machine
from inference_patches.plan import EngineConfig, Model, Plan


def _layout(quant_config: Any) -> Layout:
    if quant_config is None:
        return Layout(declaration.read(None), {})
    ours: Layout | None = getattr(quant_config, "layout", None)
    return ours or Layout(declaration.foreign(quant_config.get_name()), {})


def plan_of(vllm_config: Any, model_config: Any = None) -> Plan:
    """`model_config` is that of a draft, where it is one that loads."""
    model_config = model_config or vllm_config.model_config
    parallel, cache = vllm_config.parallel_config, vllm_config.cache_config
    offload, text = vllm_config.offload_config, model_config.hf_text_config
    options = vars(parallel) | vars(cache) | vars(offload.uva) | vars(offload.prefetch)
    options |= {  # where vLLM's config has another name than its option
        "dtype": model_config.dtype,
        "kv_cache_dtype": cache.cache_dtype,
        "attention_backend": getattr(vllm_config.attention_config.backend, "name", None),
        "spec_method": getattr(vllm_config.speculative_config, "method", None),
        "enable_lora": vllm_config.lora_config,
        "enable_hc_sp": parallel.enable_hc_sp or parallel.use_sequence_parallel_moe,
    }
    engine = EngineConfig.of(envs.feature_flags(), machine.cards(), options)
    settings = TextConfig.read(vars(text) | {"model_type": text.model_type})
    is_tied = bool(getattr(model_config.hf_config, "tie_word_embeddings", False))
    return Plan(Model(settings, _layout(vllm_config.quant_config), is_tied), engine)
