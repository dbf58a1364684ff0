"""Altered copies of a checkpoint."""

import json
import re
import shutil

import torch
from safetensors.torch import save_file

from inference_patches.formats.compressed_tensors import quantize
from tests.oracles import model as oracle

LAYERS = "model.language_model.layers"


def altered(source, folder, change):
    """`change(tensors, config)` edits the two dictionaries in place."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*"))
    tensors = oracle.stored_tensors(source)
    config = json.loads((source / "config.json").read_text())
    change(tensors, config)
    save_file({name: t.contiguous() for name, t in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def with_draft_layer(source, folder):
    """A 16-bit MTP layer, whose names match the quantisation patterns as in published models."""

    def add(tensors, config):
        hidden = config["text_config"]["hidden_size"]
        config["text_config"]["mtp_num_hidden_layers"] = 1
        for name, tensor in oracle.dequantized_state(source).items():
            if name.startswith(f"{LAYERS}.3."):
                tensors[name.replace(f"{LAYERS}.3", "mtp.layers.0")] = tensor.bfloat16()
        tensors["mtp.fc.weight"] = (torch.randn(hidden, 2 * hidden) / hidden**0.5).bfloat16()
        for norm in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding"):
            tensors[f"mtp.{norm}.weight"] = torch.zeros(hidden, dtype=torch.bfloat16)

    return altered(source, folder, add)


def unquantized(source, folder):
    def dequantize(tensors, config):
        del config["quantization_config"]
        tensors.clear()
        tensors |= {name: t.half() for name, t in oracle.dequantized_state(source).items()}

    return altered(source, folder, dequantize)


def as_modelopt(source, folder, algorithm, separate_file=False):
    """Each shard gets a scale of its own. MIXED_PRECISION has NVFP4 MLPs and an NVFP4 head, and
    leaves its 16-bit layers unlisted, as a published checkpoint does."""

    def convert(tensors, config):
        declared, excluded = {}, ["model.visual*", "*conv1d", "mtp*"]
        tensors.clear()
        for name, matrix in oracle.dequantized_state(source).items():
            module = name.removesuffix(".weight")
            is_b_or_a = module.endswith(("in_proj_a", "in_proj_b"))
            if not re.search(r"language_model.*_proj|lm_head", name) or is_b_or_a:
                tensors[name] = matrix.bfloat16()
                excluded += [module] * is_b_or_a
                continue
            format = "NVFP4" if re.search("mlp|lm_head", name) else "FP8"
            format = format if algorithm == "MIXED_PRECISION" else algorithm
            declared[module] = {"quant_algo": format} | (
                {"group_size": 16} if format == "NVFP4" else {}
            )
            if format == "NVFP4":
                codes, scales, divisor = quantize(matrix, "nvfp4").values()
                parts = {"weight": codes, "weight_scale": scales, "weight_scale_2": 1 / divisor[0]}
            else:
                scale = matrix.abs().max() / 448
                parts = {"weight": (matrix / scale).to(torch.float8_e4m3fn), "weight_scale": scale}
            parts["input_scale"] = torch.tensor(0.1)
            tensors |= {f"{module}.{part}": tensor for part, tensor in parts.items()}

        settings = {"quant_algo": algorithm, "group_size": 16}
        if algorithm == "MIXED_PRECISION":
            settings, excluded = settings | {"quantized_layers": declared}, ["mtp*"]
        producer = {"producer": {"name": "modelopt", "version": "0.49.0"}}
        del config["quantization_config"]
        if separate_file:
            settings |= {"exclude_modules": excluded, "kv_cache_quant_algo": "FP8"}
            (folder / "hf_quant_config.json").write_text(
                json.dumps(producer | {"quantization": settings})
            )
        else:
            kv_scheme = {"dynamic": False, "num_bits": 8, "type": "float"}
            settings |= {
                "quant_method": "modelopt",
                "ignore": excluded,
                "kv_cache_scheme": kv_scheme,
            }
            config["quantization_config"] = settings | producer

    return altered(source, folder, convert)
