"""vLLM's configs for compressed-tensors, ModelOpt and `fp8`, with their linears sent to ours."""

import copy
import logging
from typing import Any

import torch
from vllm.config import ModelConfig, get_current_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import fp8, modelopt, register_quantization_config
from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from inference_patches.checkpoints import declaration, names
from inference_patches.checkpoints.layout import Layout
from inference_patches.formats.schemes import Scheme
from inference_patches.hosts.vllm import patching
from inference_patches.hosts.vllm.layers.linear import QuantizedMethod, refuse_codes
from inference_patches.hosts.vllm.log import logger


class PackedConfig:
    """Goes before one of vLLM's configs, which keeps the layers that are not ours."""

    packed_modules_mapping: dict[str, list[str]]
    layout: Layout | None = None  # None: --quantization was given for a 16-bit checkpoint

    @classmethod
    def get_min_capability(cls) -> int:
        return 70

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        declared = declaration.read(config)
        if declared.has_kv_scheme:
            logger.info("The checkpoint has a kv_cache_scheme; --kv-cache-dtype alone decides.")
        stock: Any = super()
        made = stock.from_config(config)
        made.layout = Layout(declared, {})
        return made

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        stock: Any = super()
        if not self.layout or not isinstance(layer, LinearBase | ParallelLMHead):
            return stock.get_quant_method(layer, prefix)

        is_head = isinstance(layer, ParallelLMHead)
        fused = names.FUSED | self.packed_modules_mapping
        modules = self.layout.stored_modules(prefix or "lm_head", fused)
        model = get_current_vllm_config().model_config.hf_config
        is_tied = is_head and getattr(model, "tie_word_embeddings", False)
        scheme = None if is_tied else self.layout.shared_scheme(modules)
        if isinstance(scheme, Scheme):
            return QuantizedMethod(scheme, modules)
        if scheme is None:
            refuse_codes(layer, prefix)
            return None if is_head else UnquantizedLinearMethod()
        layer.packing_refusal = scheme
        return stock.get_quant_method(layer, prefix)


class PackedTensorsConfig(PackedConfig, compressed_tensors.CompressedTensorsConfig):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Seeing a scheme, vLLM forces an FP8 cache.
        self.stored_kv_scheme: dict[str, Any] | None = self.kv_cache_scheme
        self.kv_cache_scheme: dict[str, Any] | None = None

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        if not isinstance(layer, Attention):
            return super().get_quant_method(layer, prefix)
        # The method needs the scheme to size the k and v scales that the checkpoint holds.
        with_scheme = copy.copy(self)
        with_scheme.kv_cache_scheme = self.stored_kv_scheme
        return compressed_tensors.CompressedTensorsKVCacheMethod(with_scheme)


class PackedFp8Config(PackedConfig, fp8.Fp8Config):
    pass


class PackedModelOptFp8Config(PackedConfig, modelopt.ModelOptFp8Config):
    pass


class PackedModelOptNvfp4Config(PackedConfig, modelopt.ModelOptNvFp4Config):
    pass


class PackedModelOptMixedConfig(PackedConfig, modelopt.ModelOptMixedPrecisionConfig):
    pass


CONFIGS = {
    "compressed-tensors": PackedTensorsConfig,
    "fp8": PackedFp8Config,
    "modelopt": PackedModelOptFp8Config,
    "modelopt_fp4": PackedModelOptNvfp4Config,
    "modelopt_mixed": PackedModelOptMixedConfig,
}


def _let_the_checkpoint_choose_its_config() -> None:
    """Until vLLM takes every name of a checkpoint's format for --quantization."""

    @patching.wrap(ModelConfig, "_verify_quantization")
    def choosing(verify: Any, config: Any) -> None:
        declared = declaration.read(config.model_arch_config.quantization_config)
        if config.quantization and declared.is_packed and declared.is_named_by(config.quantization):
            config.quantization = None
        verify(config)


def register() -> None:
    _let_the_checkpoint_choose_its_config()
    # vLLM would warn of each replacement, in every process.
    registry_logger = logging.getLogger(register_quantization_config.__module__)
    was_disabled, registry_logger.disabled = registry_logger.disabled, True
    for name, config in CONFIGS.items():
        register_quantization_config(name)(config)
    registry_logger.disabled = was_disabled
