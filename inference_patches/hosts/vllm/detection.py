"""Mends what vLLM concludes from a checkpoint's config, before it builds the model."""

from typing import Any

from vllm.config import VllmConfig
from vllm.engine import arg_utils
from vllm.transformers_utils.model_arch_config_convertor import ModelArchConfigConvertorBase

from inference_patches.checkpoints import declaration, files
from inference_patches.checkpoints.layout import Layout
from inference_patches.hosts.vllm import admission


def _keep_auto_cache_in_fp16() -> None:
    """Seeing ModelOpt's KV scheme, vLLM turns `auto` into FP8."""
    arg_utils.resolve_kv_cache_dtype_string = lambda kv_cache_dtype, model_config: kv_cache_dtype


def _accept_more_of_modelopt() -> None:
    normalize = ModelArchConfigConvertorBase._normalize_quantization_config

    def knowing_more(convertor: Any, config: Any) -> Any:
        declared = getattr(config, "quantization_config", None) or {}
        settings = declared.get("quantization") or declared
        if settings.get("quant_algo") == "W4A16_NVFP4":  # the same tensors, less the input scales
            settings["quant_algo"] = "NVFP4"
        # vLLM raises at an algorithm that hf_quant_config.json names, unless it is FP8 or NVFP4.
        if "quant_algo" in settings:
            declared.update(quant_method="modelopt", producer={})
        return normalize(convertor, config)

    ModelArchConfigConvertorBase._normalize_quantization_config = knowing_more


def _headers(model_config: Any, load_config: Any) -> dict[str, files.Header]:
    if load_config.load_format not in files.SAFETENSORS_LOADERS:
        return {}
    try:
        return files.read_headers(model_config.model, model_config.revision)
    except files.NotOnHub:  # vLLM knows more sources, and the loaders check each tensor again
        return {}


def _check_before_loading() -> None:
    """vLLM's own refusal gives only a capability, and for some schemes comes much later."""
    get_config = VllmConfig._get_quantization_config

    def checking(model_config: Any, load_config: Any) -> Any:
        declared = model_config.model_arch_config.quantization_config or {}
        # A mixed checkpoint's map of layers may be in a file that vLLM has yet to read.
        if declared.get("quant_algo") != "MIXED_PRECISION" and admission.lacks_newer_kernels():
            declaration.read(declared).require_volta_kernels()
        config = get_config(model_config, load_config)
        if layout := getattr(config, "layout", None):
            layers = getattr(model_config.hf_text_config, "num_hidden_layers", 0)
            config.layout = Layout(layout.declaration, _headers(model_config, load_config), layers)
            if admission.lacks_newer_kernels():
                layout.declaration.require_volta_kernels()
                has_gdn = hasattr(model_config.hf_text_config, "linear_num_key_heads")
                config.layout.refuse_foreign_experts(has_gdn)
            config.layout.check()
        return config

    VllmConfig._get_quantization_config = staticmethod(checking)


def install() -> None:
    _keep_auto_cache_in_fp16()
    _accept_more_of_modelopt()
    _check_before_loading()
