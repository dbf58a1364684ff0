"""Writes a Qwen3.8-shaped checkpoint of random weights, with no download."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from inference_patches.checkpoints import architecture, names
from inference_patches.formats.quantize import quantize
from inference_patches.formats.stored_linear import E4M3_MAX, to_e4m3
from inference_patches.synthetic import configs
from inference_patches.synthetic.shapes import ModelShape
from inference_patches.synthetic.tokenizer import write_tokenizer

_TENSORS_PER_FILE = 64
# Louder, so that gates open and shut, and an expert that only just makes it weighs little.
_LOUD = re.compile(r"input_mix|block_inject|mlp\.gate\.")


def random_tensor(name: str, size: torch.Size, generator: torch.Generator) -> torch.Tensor:
    """Values that keep activations near 1, so that a wiring fault moves the output a long way."""
    device = generator.device
    noise = torch.randn(size, generator=generator, device=device)
    if "embed_tokens" in name or "ngram_embedding" in name:
        return noise
    if len(size) > 1:
        # A gain of its own gives each shard of a fused layer a different scale.
        gain = 0.6 + 0.8 * torch.rand((), generator=generator, device=device)
        gain *= 4 if _LOUD.search(name) else 1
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


def stored_sizes(model: Any) -> Iterator[tuple[str, torch.Size]]:
    sizes, text = {name: p.shape for name, p in model.named_parameters()}, model.config.text_config
    if getattr(text, "mtp_num_hidden_layers", 0):
        sizes |= architecture.draft_sizes({names.bare(n): size for n, size in sizes.items()}, text)
    for name, size in sizes.items():
        yield from architecture.by_expert(name, size)


def _stored_table(name: str, values: torch.Tensor, shards: int) -> dict[str, torch.Tensor]:
    module, scale = name.removesuffix(".weight"), (values.abs().max() / E4M3_MAX).bfloat16()
    parts = enumerate(to_e4m3(values / scale.float()).chunk(shards))
    stored = {f"{module}.shard_{number}.weight": part.clone() for number, part in parts}
    return stored | {f"{module}.weight_scale": scale.reshape(1)}


def write_configs(folder: Path, shape: ModelShape) -> torch.nn.Module:
    """All but the weights, which is enough for vLLM's dummy ones. Returns an empty model."""
    folder.mkdir(parents=True, exist_ok=True)
    config = configs.model_config(shape, write_tokenizer(folder, shape.vocabulary))
    model: torch.nn.Module = architecture.empty_model(config)
    patterns = configs.format_patterns(shape)
    unquantized = [
        name
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and not configs.format_of(name, patterns)
    ]
    config["quantization_config"] = configs.quantization_config(
        patterns, unquantized, shape.kv_cache_scheme
    )
    for file, document in (configs.preprocessor_configs() | {"config.json": config}).items():
        (folder / file).write_text(json.dumps(document, indent=1))
    return model


def write_checkpoint(
    folder: Path, shape: ModelShape, *, seed: int = 0, device: torch.device | str = "cpu"
) -> None:
    """`device` only does the arithmetic: a GPU makes billions of weights in seconds."""
    model: Any = write_configs(folder, shape)
    patterns = configs.format_patterns(shape)
    generator = torch.Generator(device).manual_seed(seed)

    def stored_as(name: str, size: torch.Size) -> dict[str, torch.Tensor]:
        module = name.removesuffix(".weight")
        values = random_tensor(name, size, generator)
        if module.endswith("ngram_embedding"):
            return _stored_table(name, values, model.config.text_config.split_ngram_parts)
        tensors = stored_tensors(name, values, configs.format_of(module, patterns))
        if shape.kv_cache_scheme and module.endswith((".k_proj", ".v_proj")):
            tensors[module.replace("_proj", "_scale")] = torch.tensor([0.03], dtype=torch.bfloat16)
        return tensors

    weight_map: dict[str, str] = {}
    remaining = stored_sizes(model)
    for number in itertools.count(1):
        tensors = {
            stored_name: tensor.cpu()
            for name, size in itertools.islice(remaining, _TENSORS_PER_FILE)
            for stored_name, tensor in stored_as(name, size).items()
        }
        if not tensors:
            break
        file = f"model-{number:05}.safetensors"
        save_file(tensors, folder / file, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(tensors, file)

    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=1))
