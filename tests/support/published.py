"""Qwen3.8-27B's shapes, as checkpoints with real headers and no data on the disk."""

import dataclasses
import json

import torch
from transformers import Qwen3_5Config, Qwen3_5ForConditionalGeneration

from inference_patches.checkpoints import configs, shapes
from inference_patches.checkpoints.tokenizer import write_tokenizer

VISION = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16}
_DTYPES = {"BF16": 2, "F8_E4M3": 1, "U8": 1, "F32": 4}


def rank_of_27b(ranks):
    """A TP1 model with one rank's share."""
    split = ("mlp", "query_heads", "kv_heads", "gdn_key_heads", "gdn_value_heads", "vocabulary")
    sizes = {name: getattr(shapes.RANK_TWIN, name) * 4 // ranks for name in split}
    return dataclasses.replace(shapes.RANK_TWIN, **sizes, fp8_head=True)


def _headers(module, format, rows, columns):
    if format == "fp8":
        parts = {"weight": ("F8_E4M3", [rows, columns]), "weight_scale": ("BF16", [rows, 1])}
    else:
        parts = {
            "weight_packed": ("U8", [rows, columns // 2]),
            "weight_scale": ("F8_E4M3", [rows, columns // 16]),
            "weight_global_scale": ("F32", [1]),
        }
    return {f"{module}.{part}": header for part, header in parts.items()}


def write_hollow_27b(folder):
    shape = rank_of_27b(1)
    config = configs.model_config(shape, write_tokenizer(folder, 1000))
    config["vision_config"] |= VISION
    with torch.device("meta"):
        model = Qwen3_5ForConditionalGeneration(Qwen3_5Config(**json.loads(json.dumps(config))))
    patterns, headers = configs.format_patterns(shape), {}
    for name, tensor in model.state_dict().items():
        module = name.removesuffix(".weight")
        format = "visual" not in name and configs.format_of(module, patterns)
        headers |= (
            _headers(module, format, *tensor.shape) if format else {name: ("BF16", tensor.shape)}
        )
    config["quantization_config"] = configs.quantization_config(patterns, ["re:.*visual.*"])
    (folder / "config.json").write_text(json.dumps(config))

    table, end = {}, 0
    for name, (dtype, size) in headers.items():
        start, end = end, end + _DTYPES[dtype] * torch.Size(size).numel()
        table[name] = {"dtype": dtype, "shape": list(size), "data_offsets": [start, end]}
    encoded = json.dumps(table).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        file.truncate(file.tell() + end)
    return folder
