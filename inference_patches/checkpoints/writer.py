"""Writes a Qwen3.8-shaped checkpoint of random weights, with no download."""

import copy
import itertools
import json
import re
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import Qwen3_5Config, Qwen3_5ForConditionalGeneration

from inference_patches.checkpoints import configs
from inference_patches.checkpoints.shapes import ModelShape
from inference_patches.checkpoints.tokenizer import write_tokenizer
from inference_patches.formats.stored_linear import quantize

_TENSORS_PER_FILE = 64


def random_tensor(name: str, size: torch.Size, generator: torch.Generator) -> torch.Tensor:
    """Values that keep activations near 1, so that a wiring fault moves the output a long way."""
    device = generator.device
    noise = torch.randn(size, generator=generator, device=device)
    if "embed_tokens" in name:
        return noise
    if len(size) > 1:
        # A gain of its own gives each shard of a fused layer a different scale.
        gain = 0.6 + 0.8 * torch.rand((), generator=generator, device=device)
        return noise * (gain / size[1:].numel() ** 0.5)
    if name.endswith("A_log"):
        return noise / 2 - 1
    # The text model's other norms multiply by 1 + weight.
    multiplies = re.search(r"(linear_attn\.norm|visual\..*)\.weight$", name)
    return noise / 5 + (1 if multiplies else 0)


def stored_tensors(name: str, values: torch.Tensor, format: str | None) -> dict[str, torch.Tensor]:
    """One parameter as compressed-tensors stores it."""
    if not format:
        return {name: values.bfloat16()}
    parts = dict(quantize(values, format))
    if format == "nvfp4":
        parts["input_global_scale"] = torch.ones(1)
    return {f"{name.removesuffix('.weight')}.{part}": tensor for part, tensor in parts.items()}


def write_checkpoint(
    folder: Path, shape: ModelShape, *, seed: int = 0, device: torch.device | str = "cpu"
) -> None:
    """`device` only does the arithmetic: a GPU makes billions of weights in seconds."""
    folder.mkdir(parents=True, exist_ok=True)
    config = configs.model_config(shape, write_tokenizer(folder, shape.vocabulary))
    with torch.device("meta"):
        model = Qwen3_5ForConditionalGeneration(Qwen3_5Config(**copy.deepcopy(config)))

    patterns = configs.format_patterns(shape)
    formats = {
        name: configs.format_of(name, patterns)
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear)
    }
    generator = torch.Generator(device).manual_seed(seed)

    def stored_as(name: str, size: torch.Size) -> dict[str, torch.Tensor]:
        module = name.removesuffix(".weight")
        tensors = stored_tensors(name, random_tensor(name, size, generator), formats.get(module))
        if shape.kv_cache_scheme and module.endswith(("k_proj", "v_proj")):
            tensors[module.replace("_proj", "_scale")] = torch.tensor([0.03], dtype=torch.bfloat16)
        return tensors

    weight_map: dict[str, str] = {}
    remaining = iter(model.state_dict().items())
    for number in itertools.count(1):
        tensors = {
            stored_name: tensor.cpu()
            for name, meta in itertools.islice(remaining, _TENSORS_PER_FILE)
            for stored_name, tensor in stored_as(name, meta.shape).items()
        }
        if not tensors:
            break
        file = f"model-{number:05}.safetensors"
        save_file(tensors, folder / file, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(tensors, file)

    unquantized = [name for name, format in formats.items() if format is None]
    config["quantization_config"] = configs.quantization_config(
        patterns, unquantized, shape.kv_cache_scheme
    )
    documents = configs.preprocessor_configs() | {
        "config.json": config,
        "model.safetensors.index.json": {"metadata": {}, "weight_map": weight_map},
    }
    for file, document in documents.items():
        (folder / file).write_text(json.dumps(document, indent=1))
