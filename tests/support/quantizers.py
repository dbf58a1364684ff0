"""Runs in the quantisers' environment: `python quantizers.py SOURCE FOLDER RECIPE`.

A real tool writes the checkpoint, and the same tool's own reader then dequantises it.
"""

import json
import shutil
import sys
import types
from collections import defaultdict
from functools import partial
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

DEQUANTIZED = "dequantized/weights.safetensors"
KEPT = ["lm_head", r"re:.*visual.*", r"re:.*in_proj_[ab]$", r"re:.*(\.|_expert_)gate$", "re:mtp.*"]


def _model(source):
    (name,) = json.loads((source / "config.json").read_text())["architectures"]
    return getattr(transformers, name).from_pretrained(source, dtype=torch.bfloat16)


def _samples():
    return torch.randint(900, (4, 1, 128), generator=torch.manual_seed(0))


def _modules(folder):
    modules = defaultdict(dict)
    for file in folder.glob("*.safetensors"):
        for name, tensor in load_file(file).items():
            module, part = name.rsplit(".", 1)
            modules[module][part] = tensor
    return modules


def llmcompressor(source, folder, groups):
    """`groups` gives the weights' arguments, by the pattern of their modules."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig
    from compressed_tensors.utils import match_name
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    schemes = {
        f"group_{number}": {"targets": [target], "weights": weights}
        for number, (target, weights) in enumerate(groups.items())
    }
    model = _model(source)
    oneshot(model=model, recipe=QuantizationModifier(config_groups=schemes, ignore=KEPT))
    model.save_pretrained(folder, save_compressed=True)

    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    schemes = list(QuantizationConfig.model_validate(config).config_groups.values())
    for module, parts in _modules(folder).items():
        if "weight_scale" in parts:
            named = (each for each in schemes if match_name(module, each.targets[0]))
            scheme = next(named, schemes[-1])
            compressor = BaseCompressor.get_value_from_registry(scheme.format or config["format"])
            parts["weight_scale"] = parts["weight_scale"].float()
            yield module, compressor.decompress(parts, scheme)["weight"]


def gptqmodel(source, folder, **settings):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    config = QuantizeConfig(**settings, device="cpu", offload_to_disk=False)
    model = GPTQModel.load(str(source), config)
    samples = [{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in _samples()]
    model.quantize(samples, backend=BACKEND.TORCH)
    model.save(str(folder))
    saved = GPTQModel.load(str(folder), backend=BACKEND.TORCH, device="cpu", dtype=torch.half)
    for module, layer in saved.model.named_modules():
        if hasattr(layer, "qweight"):
            layer.scales = layer.scales.float()
            yield module, layer.dequantize_weight().T


def auto_round(source, folder, format, **settings):
    from auto_round import AutoRound
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    tool = AutoRound(str(source), iters=0, disable_opt_rtn=True, device_map="cpu", **settings)
    _, saved = tool.quantize_and_save(str(folder.with_suffix(".scratch")), format=format)
    shutil.move(saved, folder)

    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    packing = config.get("packing_format", config["quant_method"])
    for module, parts in _modules(folder).items():
        if "qweight" not in parts:
            continue
        codes, zeros, scales = parts["qweight"], parts["qzeros"], parts["scales"].float()
        bits = 32 * zeros.shape[1] // scales.shape[1]
        if "awq" in packing:
            yield module, dequantize_gemm(codes, zeros, scales, bits, len(codes) // len(scales)).T
            continue
        inputs, reader = (
            32 * len(codes) // bits,
            qlinear_torch_zp if "gptq" in packing else qlinear_torch,
        )
        layer = reader.QuantLinear(bits, inputs // len(scales), inputs, scales.shape[1], False)
        layer.qweight, layer.qzeros, layer.scales = codes, zeros, scales
        yield module, layer(torch.eye(inputs)).T


def autoawq(source, folder, group_size):
    """Its model classes end before Qwen3.5, so only its rounding, layer and config are used."""
    from awq.models._config import AwqConfig
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    kept = ["visual", "in_proj_a", "in_proj_b", "mlp.gate.", "shared_expert_gate", "mtp"]
    settings = types.SimpleNamespace(w_bit=4, group_size=group_size, zero_point=True)
    tensors = {}
    for module, parts in _modules(source).items():
        matrix = parts.get("weight", torch.empty(0))
        if matrix.ndim == 2 and ".layers." in module and not any(k in f"{module}." for k in kept):
            linear = torch.nn.Linear(*reversed(matrix.shape), bias=False)
            rounded, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(settings, matrix.half())
            linear.weight.data = rounded
            layer = WQLinear_GEMM.from_linear(linear, 4, group_size, False, scales.T, zeros.T)
            parts = layer.state_dict()
            stored = layer.qweight, layer.qzeros, layer.scales.float()
            yield module, dequantize_gemm(*stored, 4, group_size).T
        tensors |= {f"{module}.{part}": tensor.contiguous() for part, tensor in parts.items()}
    config = json.loads((source / "config.json").read_text())
    declared = AwqConfig(q_group_size=group_size, modules_to_not_convert=kept)
    config["quantization_config"] = declared.to_transformers_dict()
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def _integers(bits, group_size=None, symmetric=True):
    grouping = {"strategy": "group" if group_size else "channel", "group_size": group_size}
    return {"type": "int", "num_bits": bits, "symmetric": symmetric} | grouping


RECIPES = {
    "llmcompressor": partial(llmcompressor, groups={"Linear": _integers(4, 128)}),
    "llmcompressor zeros": partial(llmcompressor, groups={"Linear": _integers(4, 32, False)}),
    "llmcompressor mixed": partial(
        llmcompressor,
        groups={
            r"re:.*in_proj_qkv$": _integers(8, 64, False),
            r"re:.*(in_proj_z|out_proj)$": _integers(4, 128),
            r"re:.*self_attn\.._proj$": {"type": "float", "num_bits": 8, "strategy": "channel"},
            r"re:.*mlp\..*_proj$": _integers(8),
        },
    ),
    "gptqmodel": partial(gptqmodel, bits=4, group_size=128, sym=True, desc_act=False),
    "gptqmodel act-order": partial(gptqmodel, bits=4, group_size=64, sym=False, desc_act=True),
    "gptqmodel v2": partial(
        gptqmodel,
        **{"bits": 4, "group_size": 32, "sym": False, "desc_act": False, "format": "gptq_v2"},
        act_group_aware=False,
        dynamic={r".*linear_attn.*": {"bits": 8, "group_size": -1}, r"-:.*o_proj": {}},
    ),
    "auto-round": partial(
        auto_round, format="auto_round", layer_config={"in_proj_qkv": {"bits": 8}}
    ),
    "auto-round zeros": partial(auto_round, format="auto_round", sym=False, group_size=64),
    "auto-round as GPTQ": partial(auto_round, format="auto_gptq", sym=False, group_size=32),
    "autoawq": partial(autoawq, group_size=128),
}


def write(recipe, source, folder):
    matrices = {f"{m}.weight": w.float().contiguous() for m, w in RECIPES[recipe](source, folder)}
    assert matrices
    for file in source.iterdir():  # the tokenizer and the processors, which some tools leave out
        if not (file.name.startswith("model") or (folder / file.name).exists()):
            shutil.copyfile(file, folder / file.name)
    (folder / DEQUANTIZED).parent.mkdir()
    save_file(matrices, folder / DEQUANTIZED)


if __name__ == "__main__":
    write(sys.argv[3], Path(sys.argv[1]), Path(sys.argv[2]))
