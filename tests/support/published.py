"""Published shapes, as checkpoints with real headers and no data on the disk."""

import dataclasses
import json
import re

import torch
from safetensors.torch import save_file

from inference_patches.checkpoints import architecture
from inference_patches.synthetic import configs, shapes, writer
from inference_patches.synthetic.tokenizer import write_tokenizer
from tests.support import integers, layouts

VISION = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16}
VISION |= {"num_position_embeddings": 2304}
_FORMATS = {"unsloth": {"fp8_head": True}, "nvidia": {"nvfp4_head": True, "nvfp4_layers": 64}}
_FILES = 31
_DTYPES = {"BF16": 2, "F8_E4M3": 1, "U8": 1, "F32": 4, "I32": 4}


def rank_of_27b(ranks, publisher):
    """A TP1 model with one rank's share, in the formats of that publisher's NVFP4 checkpoint."""
    split = ("mlp", "query_heads", "kv_heads", "gdn_key_heads", "gdn_value_heads", "vocabulary")
    sizes = {name: getattr(shapes.RANK_PROXY, name) * 4 // ranks for name in split}
    return dataclasses.replace(
        shapes.RANK_PROXY, **sizes, **_FORMATS[publisher], has_draft_layer=True
    )


def _headers(module, format, rows, columns):
    if format == "int4":
        parts = {
            "weight_packed": ("I32", [rows, columns // 8]),
            "weight_scale": ("BF16", [rows, columns // 128]),
        }
    elif format == "fp8":
        parts = {"weight": ("F8_E4M3", [rows, columns]), "weight_scale": ("BF16", [rows, 1])}
    else:
        parts = {
            "weight_packed": ("U8", [rows, columns // 2]),
            "weight_scale": ("F8_E4M3", [rows, columns // 16]),
            "weight_global_scale": ("F32", [1]),
        }
    return {f"{module}.{part}": header for part, header in parts.items()}


def write_hollow_27b(folder, publisher="unsloth"):
    _write_hollow(folder, rank_of_27b(1, publisher))
    images = json.loads((file := folder / "preprocessor_config.json").read_text())
    file.write_text(
        json.dumps(images | {"size": {"shortest_edge": 65536, "longest_edge": 1 << 24}})
    )
    return folder


def write_hollow_27b_in(format, folder):
    """In "int4" as RedHatAI publishes it, or with None in BF16."""
    config = json.loads((file := write_hollow_27b(folder) / "config.json").read_text())
    del config["quantization_config"]
    headers, kinds = {}, {}
    for name, size in writer.stored_sizes(architecture.empty_model(config)):
        if format and re.fullmatch(r"model\.language_model.*(_proj|_qkv|_z)\.weight", name):
            kinds[module := name.removesuffix(".weight")] = integers.Int()
            headers |= _headers(module, format, *size)
        else:
            headers[name] = "BF16", size
    if format:
        tool = "compressed-tensors", "pack-quantized"
        config["quantization_config"] = integers.describe(*tool, kinds, ["re:.*visual.*"])
    file.write_text(json.dumps(config))
    return _with_shards(folder, headers)


def write_hollow_flash_next(folder):
    sizes = {"mlp": 640, "query_heads": 24, "kv_heads": 2, "vocabulary": 248320}
    shape = dataclasses.replace(
        shapes.FLASH_NEXT_PROXY, **sizes, gdn_key_heads=16, gdn_value_heads=48
    )
    return _write_hollow(folder, shape, ngram_vocab_size_base=20_000_000)


def write_hollow_flash_next_rank(folder):
    """A TP1 model with one TP4 rank's share, for dummy weights."""
    return _write_hollow(folder, shapes.FLASH_NEXT_PROXY)


def write_27b_as_nvidia(folder, device):
    """At its real size, with random weights: ModelOpt's mixed layout, and the whole tower."""
    shape, schemes = rank_of_27b(1, "nvidia"), {}
    write_hollow_27b(folder, "nvidia")
    write_tokenizer(folder, shape.vocabulary)
    config = json.loads((folder / "config.json").read_text())
    sizes = list(writer.stored_sizes(architecture.empty_model(config)))
    patterns, generator = configs.format_patterns(shape), torch.Generator(device).manual_seed(0)
    for number in range(_FILES):
        tensors = {}
        for name, size in sizes[number::_FILES]:
            module, values = (
                name.removesuffix(".weight"),
                writer.random_tensor(name, size, generator),
            )
            if format := "visual" not in name and configs.format_of(module, patterns):
                schemes[module] = "tensor" if format == "fp8" else format
                parts = layouts.as_modelopt(values, schemes[module])
                tensors |= {f"{module}.{part}": tensor.cpu() for part, tensor in parts.items()}
            else:
                tensors[name] = values.bfloat16().cpu()
        save_file(tensors, folder / f"model-{number}.safetensors")
    config["quantization_config"] = layouts.modelopt_config(schemes, [])
    (folder / "config.json").write_text(json.dumps(config))


def _write_hollow(folder, shape, **text):
    config = configs.model_config(shape, write_tokenizer(folder, 1000))
    config["vision_config"] |= VISION
    config["text_config"] |= text
    model = architecture.empty_model(config)
    patterns, headers = configs.format_patterns(shape), {}
    for name, size in writer.stored_sizes(model):
        module = name.removesuffix(".weight")
        format = "visual" not in name and configs.format_of(module, patterns)
        if "ngram_embedding" in name:
            shard = "F8_E4M3", [size[0] // 16, size[1]]
            headers |= {f"{module}.shard_{number}.weight": shard for number in range(16)}
        else:
            headers |= _headers(module, format, *size) if format else {name: ("BF16", size)}
    config["quantization_config"] = configs.quantization_config(patterns, ["re:.*visual.*"])
    for file, document in (configs.preprocessor_configs() | {"config.json": config}).items():
        (folder / file).write_text(json.dumps(document))
    return _with_shards(folder, headers)


def _with_shards(folder, headers):
    for number in range(_FILES):
        write_headers(folder / f"model-{number}.safetensors", list(headers.items())[number::_FILES])
    return folder


def write_headers(path, headers):
    table, end = {}, 0
    for name, (dtype, size) in headers:
        start, end = end, end + _DTYPES[dtype] * torch.Size(size).numel()
        table[name] = {"dtype": dtype, "shape": list(size), "data_offsets": [start, end]}
    encoded = json.dumps(table).encode()
    with path.open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        file.truncate(file.tell() + end)
