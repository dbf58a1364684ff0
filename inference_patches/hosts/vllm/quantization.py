"""compressed-tensors as vLLM reads it, with FP8 and NVFP4 layers sent to our linear method."""

import contextlib
import copy
import functools
import inspect
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
    CompressedTensorsKVCacheMethod,
)
from vllm.model_executor.layers.quantization.compressed_tensors.utils import should_ignore_layer
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.transformers_utils.config import get_safetensors_params_metadata

from inference_patches.hosts.vllm import logger
from inference_patches.hosts.vllm.linear import (
    Fp8ChannelMethod,
    Fp8TensorMethod,
    Nvfp4Method,
    QuantizedMethod,
    refuse_codes,
    stored_names,
)
from inference_patches.hosts.vllm.modelopt import PackedModelOpt

# By the type, bits, strategy and group size of symmetric weights.
_METHODS: dict[tuple[object, ...], type[QuantizedMethod]] = {
    ("float", 8, "channel", None): Fp8ChannelMethod,
    ("float", 8, "tensor", None): Fp8TensorMethod,
    ("float", 4, "tensor_group", 16): Nvfp4Method,
}


class PackedTensorsConfig(CompressedTensorsConfig):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Seeing a scheme, vLLM forces an FP8 cache, which its attention cannot read on Volta.
        self.stored_kv_scheme: dict[str, Any] | None = self.kv_cache_scheme
        self.kv_cache_scheme: dict[str, Any] | None = None
        if self.stored_kv_scheme:
            logger.info("The checkpoint has a kv_cache_scheme; --kv-cache-dtype alone decides.")

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        if isinstance(layer, Attention):
            # The method needs the scheme to size the k and v scales that the checkpoint holds.
            with_scheme = copy.copy(self)
            with_scheme.kv_cache_scheme = self.stored_kv_scheme
            return CompressedTensorsKVCacheMethod(with_scheme)
        if isinstance(layer, ParallelLMHead):
            if not (scheme := self._head_scheme(prefix)):
                refuse_codes(layer, prefix)
            return self._packed_method(layer, prefix, scheme)
        if not isinstance(layer, LinearBase):
            return super().get_quant_method(layer, prefix)
        if prefix.startswith("mtp.") and not self._draft_is_quantized(prefix):
            return UnquantizedLinearMethod()
        method = self._packed_method(layer, prefix, self.get_scheme_dict(layer, prefix))
        chosen = method or super().get_quant_method(layer, prefix)
        if isinstance(chosen, UnquantizedLinearMethod):
            refuse_codes(layer, prefix)
        return chosen

    def _packed_method(
        self, layer: Any, prefix: str, scheme: dict[str, Any] | None
    ) -> QuantizedMethod | None:
        if not (weights := scheme and scheme["weights"]):
            return None
        kind = (weights.type, weights.num_bits, weights.strategy, weights.group_size)
        if self.transform_config or self.sparsity_scheme_map:
            layer.packing_refusal = "the checkpoint has transforms or sparsity"
        elif kind not in _METHODS or not weights.symmetric:
            layer.packing_refusal = "{} {}-bit weights, scaled by {}".format(*kind)
        else:
            return _METHODS[kind](stored_names(prefix, self.packed_modules_mapping))
        return None

    def _head_scheme(self, prefix: str) -> dict[str, Any] | None:
        # vLLM may rename the checkpoint's `lm_head`, which was an nn.Linear when it was quantised.
        names = (prefix, "lm_head")
        tied = getattr(get_current_vllm_config().model_config.hf_config, "tie_word_embeddings", 0)
        if tied or any(should_ignore_layer(name, self.ignore) for name in names):
            return None
        for name in names:
            with contextlib.suppress(ValueError):  # raised when no target matches
                scheme: dict[str, Any] = self.get_scheme_dict(torch.nn.Linear(1, 1), name)
                return scheme
        return None

    @functools.cached_property  # reads every shard's header, over the network for a hub name
    def _stored_tensors(self) -> set[str]:
        model = get_current_vllm_config().model_config
        return set(get_safetensors_params_metadata(model.model, revision=model.revision))

    def _draft_is_quantized(self, prefix: str) -> bool:
        # Patterns written for the model's layers also match the draft's, which are mostly 16-bit.
        names = stored_names(prefix, self.packed_modules_mapping)
        return any(f"{name}.weight_scale" in self._stored_tensors for name in names)


class QuantizableLMHead(ParallelLMHead):
    """Qwen3.5 builds its head with no quantisation config, so a quantised one could not load."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        call = inspect.signature(super().__init__).bind(*args, **kwargs)
        config = get_current_vllm_config().quant_config
        if (
            isinstance(config, PackedTensorsConfig | PackedModelOpt)
            and call.arguments.get("quant_config") is None
        ):
            call.arguments["quant_config"] = config
        super().__init__(*call.args, **call.kwargs)
