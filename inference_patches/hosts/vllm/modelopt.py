"""ModelOpt's configs as vLLM reads them, with FP8 and NVFP4 layers sent to our linear method."""

from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.engine import arg_utils
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.modelopt import (
    ModelOptFp8Config,
    ModelOptMixedPrecisionConfig,
    ModelOptNvFp4Config,
)
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.transformers_utils.model_arch_config_convertor import ModelArchConfigConvertorBase

from inference_patches.errors import CheckpointError
from inference_patches.formats.packed import GROUP
from inference_patches.hosts.vllm import admission, logger
from inference_patches.hosts.vllm.linear import (
    Fp8TensorMethod,
    ModelOptNvfp4Method,
    QuantizedMethod,
    refuse_codes,
    stored_names,
)

_METHODS: dict[str, type[QuantizedMethod]] = {"FP8": Fp8TensorMethod, "NVFP4": ModelOptNvfp4Method}


def _nvfp4(group_size: int) -> str:
    return "NVFP4" if group_size == GROUP else f"NVFP4 in groups of {group_size}"


class PackedModelOpt:
    """Goes before one of vLLM's three configs."""

    packed_modules_mapping: dict[str, list[str]]
    is_layer_excluded: Any

    def declared_format(self, name: str) -> str | None:
        """Of a module of the checkpoint that no exclusion names."""
        raise NotImplementedError

    @classmethod
    def get_min_capability(cls) -> int:
        return 70

    def _format(self, layer: torch.nn.Module, prefix: str) -> str | None:
        if isinstance(layer, ParallelLMHead):
            # vLLM may rename the checkpoint's `lm_head`.
            tied = getattr(
                get_current_vllm_config().model_config.hf_config, "tie_word_embeddings", 0
            )
            if tied or self.is_layer_excluded(prefix) or self.is_layer_excluded("lm_head"):
                return None
            return self.declared_format(prefix) or self.declared_format("lm_head")
        if self.is_layer_excluded(prefix):
            return None
        formats = {
            name: None if self.is_layer_excluded(name) else self.declared_format(name)
            for name in stored_names(prefix, self.packed_modules_mapping)
        }
        if len(set(formats.values())) > 1:
            listed = ", ".join(
                f"{name} is {format or 'not quantised'}" for name, format in formats.items()
            )
            raise CheckpointError(
                f"vLLM runs these as one layer, so they need one format: {listed}."
            )
        return formats.popitem()[1]

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        host: Any = super()
        if not isinstance(layer, LinearBase | ParallelLMHead):
            return host.get_quant_method(layer, prefix)
        if (format := self._format(layer, prefix)) is None:
            refuse_codes(layer, prefix)
            return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None
        if format in _METHODS:
            return _METHODS[format](stored_names(prefix, self.packed_modules_mapping))
        if admission.is_volta():
            raise CheckpointError(
                f"{prefix} is ModelOpt {format}, which has no kernel for a V100. FP8 with one "
                f"scale a tensor and NVFP4 in groups of {GROUP} do."
            )
        layer.packing_refusal = f"ModelOpt {format}"
        return host.get_quant_method(layer, prefix)


class PackedFp8Config(PackedModelOpt, ModelOptFp8Config):
    def declared_format(self, name: str) -> str | None:
        return str(self.quant_method)


class PackedNvfp4Config(PackedModelOpt, ModelOptNvFp4Config):
    def declared_format(self, name: str) -> str | None:
        return _nvfp4(self.group_size)


class PackedMixedConfig(PackedModelOpt, ModelOptMixedPrecisionConfig):
    def declared_format(self, name: str) -> str | None:
        if not (entry := self.quantized_layers.get(name)):
            return None
        format = str(entry["quant_algo"]).upper()
        return _nvfp4(entry.get("group_size", GROUP)) if format == "NVFP4" else format


def _keep_auto_cache_in_fp16() -> None:
    """Seeing a KV scheme, vLLM turns `auto` into FP8, which its attention cannot read on Volta."""
    resolve = arg_utils.resolve_kv_cache_dtype_string

    def as_given(kv_cache_dtype: str, model_config: Any) -> str:
        if resolve(kv_cache_dtype, model_config) != kv_cache_dtype:
            logger.info("The checkpoint has a kv_cache_scheme; --kv-cache-dtype alone decides.")
        return kv_cache_dtype

    arg_utils.resolve_kv_cache_dtype_string = as_given


def _accept_mixed_in_its_own_file() -> None:
    """vLLM can load MIXED_PRECISION from hf_quant_config.json, but refuses that producer first."""
    normalize = ModelArchConfigConvertorBase._normalize_quantization_config

    def knowing_mixed(convertor: Any, config: Any) -> Any:
        declared = getattr(config, "quantization_config", None) or {}
        if declared.get("quantization", {}).get("quant_algo") == "MIXED_PRECISION":
            declared.update(quant_method="modelopt", producer={})
        return normalize(convertor, config)

    ModelArchConfigConvertorBase._normalize_quantization_config = knowing_mixed


def register() -> None:
    register_quantization_config("modelopt")(PackedFp8Config)
    register_quantization_config("modelopt_fp4")(PackedNvfp4Config)
    register_quantization_config("modelopt_mixed")(PackedMixedConfig)
    _keep_auto_cache_in_fp16()
    _accept_mixed_in_its_own_file()
