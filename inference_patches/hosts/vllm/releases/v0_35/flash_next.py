"""Builds Flash-Next in FP16: vLLM's own model, with our attention and 16-bit linears."""

import functools
from typing import Any

import torch
from vllm.models.qwen4_exp.common import ngram_embedding
from vllm.models.qwen4_exp.nvidia import model as host_model
from vllm.models.qwen4_exp.nvidia import mtp

from inference_patches import envs
from inference_patches.errors import SetupError
from inference_patches.hosts.vllm import patches
from inference_patches.hosts.vllm.layers import linear
from inference_patches.hosts.vllm.layers.decoder import contract
from inference_patches.hosts.vllm.releases.v0_35.sparse_attention import SparseAttention


@functools.cache
def _build_in_fp16() -> None:
    settings = host_model.HyperConnectionConfig
    host_model.HyperConnectionConfig = mtp.HyperConnectionConfig = lambda **fields: settings(
        **fields | {"params_dtype": torch.float16}
    )
    host_model.Qwen4ExpQSAAttention = SparseAttention
    # Our attention keeps its cache's scales where any other does.
    host_model._remap_qsa_cache_scale_name = lambda name, layers: name


def _read_the_tables_format_from_its_tensors() -> None:
    @patches.wrap(ngram_embedding.Qwen4ExpPLEEmbeddingMethod, "from_quant_config")
    def as_stored(choose: Any, quant_config: Any, prefix: str, declared: Any = None) -> Any:
        layout = getattr(quant_config, "layout", None)
        if not (layout and (parts := layout.parts(f"{prefix}.shard_0"))):
            return choose(quant_config, prefix, declared)
        formats = {torch.float8_e4m3fn: "float8_e4m3fn", torch.uint8: "nvfp4"}
        return choose(None, prefix, formats.get(parts["weight"].dtype))


def before_load(routes: envs.Routes, vllm_config: Any) -> None:
    if hasattr(vllm_config.model_config.hf_text_config, "hc_count") and not routes.decoder:
        flags = f"{envs.QUANT_LINEAR.name}=1 and {envs.ATTENTION.name}=1"
        raise SetupError(f"In FP16, a model with hyper-connections needs {flags}.")
    _build_in_fp16()
    _read_the_tables_format_from_its_tensors()


def after_load(model: torch.nn.Module, routes: envs.Routes) -> None:
    layers = [m for m in model.modules() if isinstance(m, host_model.Qwen4ExpDecoderLayer)]
    for layer in layers:
        mixer = getattr(layer, "linear_attn", None) or layer.self_attn
        for module in filter(linear.is_unquantized, contract.linears_of(mixer)):
            linear.adopt(module)
        if isinstance(mixer, SparseAttention):
            mixer.finish(routes.fused_decode)
    if layers:
        linear.adopt_heads(model)
