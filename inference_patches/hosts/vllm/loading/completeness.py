"""Stops a quantised model with a parameter that no tensor fills. Until vLLM does so too."""

import logging
import re
from typing import Any

from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.models.utils import AutoWeightsLoader

from inference_patches.errors import CheckpointError
from inference_patches.hosts.vllm import patching
from inference_patches.hosts.vllm.loading.quantization import PackedConfig

# Scales of activations and of the KV cache are optional, and our methods check their own parts.
_OPTIONAL = ("_scale", "_zero_point")


def _is_no_conversion_of_ours(record: logging.LogRecord) -> bool:
    """vLLM warns of every tensor whose dtype is not its parameter's. Our readers check those."""
    message = record.getMessage()
    cast = re.match(r"Attempted to load weight (\S+) with dtype \S+ into .* (\S+)$", message)
    return not cast or (cast[1].endswith((".weight", ".bias")) and "8" not in cast[2])


def install() -> None:
    logging.getLogger(AutoWeightsLoader.__module__).addFilter(_is_no_conversion_of_ours)

    @patching.wrap(DefaultModelLoader, "load_weights")
    def load_completely(load_weights: Any, loader: Any, model: Any, model_config: Any) -> None:
        layers = [layer for layer in model.modules() if hasattr(layer, "quant_config")]
        if not any(isinstance(layer.quant_config, PackedConfig) for layer in layers):
            load_weights(loader, model, model_config)
            return
        held = (name for name, parameter in model.named_parameters() if parameter.numel())
        expected = {name for name in held if not name.endswith(_OPTIONAL)}
        load_model = model.load_weights

        def checking(weights: Any) -> Any:
            loaded = load_model(weights)
            if loaded is not None and (unfilled := sorted(expected - loaded)):
                raise CheckpointError(
                    f"The checkpoint has nothing for {unfilled[0]} ({len(unfilled)} unfilled in "
                    "all). Download it again."
                )
            return loaded

        model.load_weights = checking
        try:
            load_weights(loader, model, model_config)
        finally:
            del model.load_weights
