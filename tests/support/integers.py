"""A checkpoint rewritten in integers, from the formats' definitions and none of our code."""

import re
from typing import NamedTuple

import torch

from tests.support.checkpoints import altered, with_dequantized
from tests.support.layouts import B_OR_A, HEAD, taken_out

ROUTERS = r"(\.|_expert_)gate$"


class Int(NamedTuple):
    bits: int = 4
    group: int = 128  # -1: by channel
    has_zeros: bool = False
    order: int = 0  # act-order shuffles the inputs within each of so many shares


def _words(values, bits):
    """Along the last axis, the first value lowest."""
    values = torch.nn.functional.pad(values, (0, -values.shape[-1] % (32 // bits)))
    shifts = bits * torch.arange(32 // bits)
    return (values.unflatten(-1, (-1, len(shifts))) << shifts).sum(dim=-1)


def _rounded(matrix, kind, module, dtype):
    """Codes, zero points, scales and each input's group."""
    (rows, inputs), middle = matrix.shape, 2 ** (kind.bits - 1)
    index = torch.arange(inputs) // (inputs if kind.group < 0 else kind.group)
    # Modules that read the same input have the same order, as after a real calibration.
    generator = torch.manual_seed(inputs + sum(map(ord, module.rpartition(".")[0])))
    if kind.order:
        shuffle = torch.rand(kind.order, inputs // kind.order, generator=generator).argsort()
        index = index.view(kind.order, -1).gather(1, shuffle).flatten()
    size = rows, int(index.max()) + 1
    peaks = torch.zeros(size).scatter_reduce(1, index.expand(rows, -1), matrix.abs(), "amax")
    scales = (peaks / middle).clamp(min=1e-5).to(dtype)
    zeros = torch.full(size, middle)
    if kind.has_zeros:
        zeros += torch.randint(-2, 3, size, generator=generator)
        zeros[0, 0], zeros[1, 0] = 0, 2 * middle - 1
    else:  # as AutoRound's are
        scales *= 1 - 2 * torch.randint(2, size, generator=generator)
    codes = (matrix / scales[:, index]).round().long() + zeros[:, index]
    return codes.clamp(0, 2 * middle - 1), zeros, scales, index


def _stored(packing, kind, codes, zeros, scales, index):
    bits = kind.bits
    if packing == "awq":
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        qweight, qzeros = (t.T.unflatten(1, (-1, 8))[..., order].flatten(1) for t in (codes, zeros))
        words = {"qweight": _words(qweight, 4).int(), "qzeros": _words(qzeros, 4).int()}
        return words | {"scales": scales.T}
    if packing.startswith("gptq"):
        qzeros = _words(zeros.T - int(packing == "gptq"), bits).int()
        words = {"qweight": _words(codes, bits).int().T, "qzeros": qzeros}
        return words | {"scales": scales.T, "g_idx": index.int()}
    parts = {"weight_scale": scales} | ({"weight_g_idx": index.int()} if kind.order else {})
    if packing == "int-quantized":
        signed = {"weight": codes} | ({"weight_zero_point": zeros} if kind.has_zeros else {})
        return parts | {name: (values - 128).to(torch.int8) for name, values in signed.items()}
    parts |= {"weight_packed": _words(codes, bits).int(), "weight_shape": torch.tensor(codes.shape)}
    return parts | ({"weight_zero_point": _words(zeros.T, bits).int().T} if kind.has_zeros else {})


def _compressed_tensors_config(packing, kinds, plain):
    def group(kind):
        weights = {"type": "int", "num_bits": kind.bits, "symmetric": not kind.has_zeros}
        weights |= {"strategy": "channel"}
        if kind.group > 0:
            weights |= {"strategy": "group", "group_size": kind.group}
        weights["actorder"] = "group" if kind.order else None
        targets = [module for module in kinds if kinds[module] == kind]
        return {
            "targets": ["Linear"] if len(targets) == len(kinds) else targets,
            "weights": weights,
        }

    groups = {f"group_{n}": group(kind) for n, kind in enumerate(dict.fromkeys(kinds.values()))}
    settings = {"format": packing, "quantization_status": "compressed", "config_groups": groups}
    return settings | {"quant_method": "compressed-tensors", "ignore": plain}


def describe(tool, packing, kinds, plain):
    """The quantization_config, from the quantised modules' kinds and the other linears."""
    if tool == "compressed-tensors":
        return _compressed_tensors_config(packing, kinds, plain)

    def settings(kind):
        return {"bits": kind.bits, "group_size": kind.group, "sym": not kind.has_zeros}

    usual = max(dict.fromkeys(kinds.values()), key=list(kinds.values()).count)
    others = {module: settings(kind) for module, kind in kinds.items() if kind != usual}
    config = settings(usual) | {"quant_method": tool}
    if tool == "awq":
        config["zero_point"] = not config.pop("sym")
        return config | {"version": "gemm", "modules_to_not_convert": plain}
    if tool == "gptq":
        dynamic = {f"+:{re.escape(module)}$": each for module, each in others.items()}
        dynamic |= {f"-:{re.escape(module)}$": {} for module in plain}
        config |= {"desc_act": bool(usual.order), "lm_head": HEAD in kinds}
        return config | {"checkpoint_format": packing, "dynamic": dynamic}
    formats = {
        "gptq": "auto_round:auto_gptq",
        "gptq_v2": "auto_round",
        "awq": "auto_round:auto_awq",
    }
    others |= {HEAD: settings(kinds[HEAD])} if HEAD in kinds else {}
    others |= {module: {"bits": 16, "data_type": "float"} for module in plain}
    return config | {"data_type": "int", "packing_format": formats[packing], "extra_config": others}


_USUAL = {B_OR_A: None, HEAD: None}
# The tool, its packing, and rules of which the first that a linear matches decides. None: 16-bit.
LAYOUTS = {
    "compressed-tensors": ("compressed-tensors", "pack-quantized", _USUAL | {"": Int()}),
    "compressed-tensors zeros": ("compressed-tensors", "pack-quantized", {"": Int(4, 32, True)}),
    "compressed-tensors mixed": (
        *("compressed-tensors", "pack-quantized"),
        {"in_proj_qkv|k_proj": Int(8, 64, True), "up_proj": Int(4, -1), HEAD: Int(8), "": Int()},
    ),
    "compressed-tensors act-order": (
        *("compressed-tensors", "pack-quantized"),
        _USUAL | {"": Int(4, 32, order=4)},
    ),
    "compressed-tensors bytes": (
        *("compressed-tensors", "int-quantized"),
        {"mlp": Int(8, -1, True), "": Int(8, -1)},
    ),
    "awq": ("awq", "awq", _USUAL | {"": Int(4, 128, True)}),
    "gptq": ("gptq", "gptq", _USUAL | {"linear_attn": Int(8, 32), "": Int()}),
    "gptq act-order": ("gptq", "gptq", {"": Int(4, 64, True, order=4)}),
    "gptq v2": ("gptq", "gptq_v2", _USUAL | {"mlp": Int(4, -1, True), "": Int(8, 64, True)}),
    "auto-round": ("auto-round", "gptq", {B_OR_A: None, "in_proj_qkv": Int(8), "": Int()}),
    "auto-round zeros": ("auto-round", "gptq_v2", _USUAL | {"": Int(4, 64, True)}),
    "auto-round as AWQ": ("auto-round", "awq", _USUAL | {"": Int(4, 32, True)}),
}


def write(layout, source, folder, rules=None):
    tool, packing, usual_rules = LAYOUTS[layout]
    rules, matrices = {f"visual|embed|{ROUTERS}": None} | (rules or usual_rules), {}
    dtype = torch.bfloat16 if tool == "compressed-tensors" else torch.half

    def convert(tensors, config):
        kinds, plain = {}, []
        for name, matrix in taken_out(tensors, source).items():
            module = name.removesuffix(".weight")
            kind = next(rules[pattern] for pattern in rules if re.search(pattern, module))
            if not (kind and matrix.ndim == 2):
                tensors[name] = matrix.bfloat16()
                plain += [module] * (matrix.ndim == 2 and "embed" not in name)
                continue
            codes, zeros, scales, index = rounded = _rounded(matrix, kind, module, dtype)
            kinds[module] = kind
            matrices[name] = (codes - zeros[:, index]) * scales[:, index].float()
            parts = _stored(packing, kind, *rounded)
            tensors |= {f"{module}.{part}": tensor for part, tensor in parts.items()}
        config["quantization_config"] = describe(tool, packing, kinds, plain)

    return with_dequantized(altered(source, folder, convert), matrices)
