"""vLLM's quantisation configs, with their linears sent to ours."""

import copy
import logging
from typing import Any

import torch
from vllm.config import ModelConfig, get_current_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import fp8, modelopt, register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.models.utils import WeightsMapper

from inference_patches.checkpoints import declaration, names
from inference_patches.checkpoints.layout import Layout
from inference_patches.formats.schemes import Scheme
from inference_patches.hosts.vllm import patching
from inference_patches.hosts.vllm.layers.linear import refuse_codes
from inference_patches.hosts.vllm.layers.quantized_linear import QuantizedMethod
from inference_patches.hosts.vllm.log import logger


class PackedConfig:
    """Goes before one of vLLM's configs, which keeps the layers that are not ours."""

    packed_modules_mapping: dict[str, list[str]]
    layout: Layout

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

    @staticmethod
    def get_checkpoint_weight_mapper() -> WeightsMapper:
        """vLLM's own drops every g_idx."""
        return WeightsMapper()

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        stock: Any = super()
        if not isinstance(layer, LinearBase | ParallelLMHead):
            return stock.get_quant_method(layer, prefix)

        is_head = isinstance(layer, ParallelLMHead)
        fused = names.FUSED | self.packed_modules_mapping
        modules = self.layout.stored_modules(prefix or "lm_head", fused)
        model = get_current_vllm_config().model_config.hf_config
        is_tied = is_head and getattr(model, "tie_word_embeddings", False)
        scheme = None if is_tied else self.layout.shared_scheme(modules)
        if isinstance(scheme, Scheme):
            stored = {module: self.layout.scheme_within(module, scheme) for module in modules}
            return QuantizedMethod(scheme, stored)
        if scheme is None:
            refuse_codes(layer, prefix)
            return None if is_head else UnquantizedLinearMethod()
        raise declaration.no_kernel(f"{prefix} is {scheme}")


class PackedTensorsConfig(PackedConfig, compressed_tensors.CompressedTensorsConfig):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Seeing a scheme, vLLM forces an FP8 cache.
        self.stored_kv_scheme: dict[str, Any] | None = self.kv_cache_scheme
        self.kv_cache_scheme: dict[str, Any] | None = None

    @classmethod
    def _quantization_scheme_map_from_config(cls, config: dict[str, Any]) -> Any:
        """vLLM refuses some integer groups that we read, such as those with act-order."""
        groups = {
            name: group
            for name, group in (config.get("config_groups") or {}).items()
            if (group.get("weights") or {}).get("type", "int") != "int"
        }
        return super()._quantization_scheme_map_from_config(config | {"config_groups": groups})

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


class _NoLayers(QuantizationConfig):
    """In the place of one of vLLM's configs, where none of its layers would be left."""

    name: str

    def get_name(self) -> Any:
        return self.name

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16, torch.float32]  # the plan refuses, with the cure

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        return cls()

    def get_quant_method(self, layer: Any, prefix: str) -> None:
        return None


class IntegerConfig(PackedConfig, _NoLayers):
    """AWQ, GPTQ and AutoRound. vLLM's own refuse much that we read, and reshape b/a for Marlin."""

    name = "volta_integer"

    @classmethod
    def override_quantization_method(cls, config: dict[str, Any], *_: Any, **__: Any) -> Any:
        declared = declaration.read(config)
        is_ours = declared.is_packed and declared.method in declaration.INTEGER_METHODS
        return cls.name if is_ours else None


class OnlineConfig(PackedConfig, _NoLayers):
    """--quantization fp8, for a 16-bit checkpoint."""

    name = "volta_fp8"

    def __init__(self) -> None:
        super().__init__()
        self.layout = Layout(declaration.read(None).with_option(declaration.ONLINE_OPTION), {})


CONFIGS = {
    "compressed-tensors": PackedTensorsConfig,
    "fp8": PackedFp8Config,
    "modelopt": PackedModelOptFp8Config,
    "modelopt_fp4": PackedModelOptNvfp4Config,
    "modelopt_mixed": PackedModelOptMixedConfig,
    IntegerConfig.name: IntegerConfig,
    OnlineConfig.name: OnlineConfig,
}


def _let_the_checkpoint_choose_its_config() -> None:
    """Until vLLM takes any name of a checkpoint's format, and lets a plugin have `fp8` online."""

    @patching.wrap(ModelConfig, "_verify_quantization")
    def choosing(verify: Any, config: Any) -> None:
        declared = declaration.read(config.model_arch_config.quantization_config)
        if config.quantization and declared.is_packed and declared.is_named_by(config.quantization):
            config.quantization = None
        elif config.quantization == declaration.ONLINE_OPTION and not declared.is_quantized:
            config.quantization = OnlineConfig.name
        verify(config)


def register() -> None:
    _let_the_checkpoint_choose_its_config()
    # vLLM would warn of each replacement, in every process.
    registry_logger = logging.getLogger(register_quantization_config.__module__)
    was_disabled, registry_logger.disabled = registry_logger.disabled, True
    for name, config in CONFIGS.items():
        register_quantization_config(name)(config)
    registry_logger.disabled = was_disabled
