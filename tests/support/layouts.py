"""A checkpoint rewritten in each published layout. Every shard gets a scale of its own."""

import json
import re

import torch

from inference_patches.formats.quantize import quantize
from tests.oracles.model import dequantized_state
from tests.support.checkpoints import altered

B_OR_A, MLP, HEAD = r"in_proj_[ab]$", r"\.mlp\.", "lm_head"
TABLE = "ngram_embedding"  # FP8 in every layout
_FP8 = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": False}
_FP4 = _FP8 | {"num_bits": 4, "strategy": "tensor_group", "group_size": 16}
# The format, weights and activations of a compressed-tensors group.
_GROUPS = {
    "channel": ("float-quantized", _FP8 | {"strategy": "channel"}, None),
    "tensor": ("float-quantized", _FP8 | {"strategy": "tensor"}, _FP8 | {"strategy": "tensor"}),
    "block": (
        "float-quantized",
        _FP8 | {"strategy": "block", "block_structure": [128, 128]},
        _FP8 | {"strategy": "group", "group_size": 128, "dynamic": True},
    ),
    "nvfp4": ("nvfp4-pack-quantized", _FP4, _FP4 | {"dynamic": "local"}),
    "nvfp4a16": ("nvfp4-pack-quantized", _FP4, None),
}


def _parts(matrix, scheme):
    """As compressed-tensors names them."""
    if scheme == "tensor":
        scale = (matrix.abs().max() / 448).bfloat16().reshape(1)
        codes = (matrix / scale.float()).clamp(-448, 448).to(torch.float8_e4m3fn)
        return {"weight": codes, "weight_scale": scale, "input_scale": torch.ones(1).bfloat16()}
    if scheme == "block":
        rows, columns = (torch.arange(size) // 128 for size in matrix.shape)
        gains = 0.5 + torch.rand(len(rows), len(columns), generator=torch.manual_seed(0))
        codes, scales = quantize(matrix * gains[rows[:, None], columns], "fp8_block").values()
        return {"weight": codes, "weight_scale": scales}
    parts = dict(quantize(matrix, "fp8" if scheme == "channel" else "nvfp4"))
    return parts | ({"input_global_scale": torch.ones(1)} if scheme == "nvfp4" else {})


def _as_modelopt_parts(parts):
    renamed = {"input_scale": torch.tensor(0.1)}
    if "weight_packed" not in parts:
        return parts | renamed | {"weight_scale": parts["weight_scale"].float()[0]}
    renamed["weight_scale_2"] = 1 / parts["weight_global_scale"][0]
    return renamed | {"weight": parts["weight_packed"], "weight_scale": parts["weight_scale"]}


def as_modelopt(matrix, scheme):
    return _as_modelopt_parts(_parts(matrix, scheme))


def _as_official_parts(parts):
    return {"weight": parts["weight"], "weight_scale_inv": parts["weight_scale"]}


def _compressed_tensors_config(schemes, plain):
    groups = {}
    for scheme in dict.fromkeys(schemes.values()):
        targets = [module for module in schemes if schemes[module] == scheme]
        keys = ("format", "weights", "input_activations")
        group = dict(zip(keys, _GROUPS[scheme], strict=True))
        groups[f"group_{len(groups)}"] = group | {
            "targets": ["Linear"] if len(targets) == len(schemes) else targets
        }
    return {
        "quant_method": "compressed-tensors",
        "format": "mixed-precision" if len(groups) > 1 else groups["group_0"]["format"],
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": plain,
        "sparsity_config": {},
        "transform_config": {},
    }


def modelopt_config(schemes, plain):
    entries = {"tensor": {"quant_algo": "FP8"}, "nvfp4": {"quant_algo": "NVFP4", "group_size": 16}}
    settings = entries[next(iter(schemes.values()))] | {
        "ignore": ["model.visual*", "*conv1d", *(name for name in plain if "visual" not in name)]
    }
    if len(set(schemes.values())) > 1:  # a published one leaves its 16-bit layers unlisted
        layers = {module: entries[scheme] for module, scheme in schemes.items()}
        settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers, "ignore": ["mtp*"]}
    return settings | {
        "quant_method": "modelopt",
        "producer": {"name": "modelopt", "version": "0.49.0"},
        "kv_cache_scheme": {"dynamic": False, "num_bits": 8, "type": "float"},
    }


def _official_config(schemes, plain):
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": plain,
    }


_FAMILIES = {
    "compressed-tensors": (dict, _compressed_tensors_config),
    "modelopt": (_as_modelopt_parts, modelopt_config),
    "fp8": (_as_official_parts, _official_config),
}
# The first pattern that a linear of the text model matches gives its scheme. None: 16-bit.
PUBLISHED = {
    "compressed-tensors all NVFP4": {HEAD: None, "": "nvfp4"},
    "compressed-tensors weight-only": {B_OR_A: None, MLP: "nvfp4a16", "": "channel"},
    "compressed-tensors per-tensor FP8": {HEAD: None, "": "tensor"},
    "compressed-tensors block FP8": {B_OR_A: None, "": "block"},
    "modelopt NVFP4": {B_OR_A: None, "": "nvfp4"},
    "modelopt FP8": {B_OR_A: None, HEAD: None, "": "tensor"},
    "modelopt mixed": {B_OR_A: None, MLP: "nvfp4", HEAD: "nvfp4", "": "tensor"},
    "fp8 official": {B_OR_A: None, HEAD: None, "": "block"},
}


def taken_out(tensors, source):
    """Removes all but the n-gram table, which keeps its format, and returns them dequantised."""
    for name in [name for name in tensors if TABLE not in name]:
        del tensors[name]
    return {name: matrix for name, matrix in dequantized_state(source).items() if TABLE not in name}


def write(layout, source, folder, rules=None):
    as_parts, describe = _FAMILIES[layout.split()[0]]
    rules = rules or PUBLISHED[layout]

    def convert(tensors, config):
        schemes, plain = {}, []
        for name, matrix in taken_out(tensors, source).items():
            module = name.removesuffix(".weight")
            is_linear = matrix.ndim == 2 and "embed" not in name
            scheme = next(rules[pattern] for pattern in rules if re.search(pattern, module))
            if scheme and is_linear and "visual" not in name:
                schemes[module] = scheme
                parts = as_parts(_parts(matrix, scheme))
                tensors |= {f"{module}.{part}": tensor for part, tensor in parts.items()}
            else:
                tensors[name] = matrix.bfloat16()
                plain += [module] * is_linear
        config["quantization_config"] = describe(schemes, plain)

    return altered(source, folder, convert)


def move_to_hf_quant_config(folder):
    """As older ModelOpt releases wrote it."""
    config = json.loads((folder / "config.json").read_text())
    declared = config.pop("quantization_config")
    settings = {k: declared[k] for k in declared.keys() & {"quant_algo", "quantized_layers"}}
    settings |= {"exclude_modules": declared["ignore"], "kv_cache_quant_algo": "FP8"}
    separate = {"producer": declared["producer"], "quantization": settings | {"group_size": 16}}
    (folder / "hf_quant_config.json").write_text(json.dumps(separate))
    (folder / "config.json").write_text(json.dumps(config))
