"""A checkpoint's dequantised weights in FP32 transformers."""

import copy
import json
from collections import defaultdict

import torch
import transformers
from safetensors.torch import load_file
from transformers.initialization import no_init_weights

from tests.oracles.attention import nearest_e4m3
from tests.oracles.weights import dense

# In a folder: the quantised matrices, as whatever wrote the checkpoint dequantises them.
DEQUANTIZED = "dequantized/weights.safetensors"


def stored_tensors(folder):
    files = sorted(folder.glob("*.safetensors"))
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def _is_by_block(parts):
    return "weight_packed" not in parts and len(parts["weight_scale"]) < len(parts["weight"])


def dequantized_state(folder):
    modules = defaultdict(dict)
    for name, tensor in stored_tensors(folder).items():
        module, part = name.rsplit(".", 1)
        modules[module][part] = tensor
    state = load_file(folder / DEQUANTIZED) if (folder / DEQUANTIZED).exists() else {}
    for name in state:
        kept = modules[module := name.removesuffix(".weight")]
        modules[module] = {key: kept[key] for key in kept.keys() & {"bias"}}
    for table in [module for module in modules if module.endswith("ngram_embedding")]:
        shards = [m for m in modules if m.startswith(f"{table}.shard_")]
        codes = [modules.pop(f"{table}.shard_{n}")["weight"].float() for n in range(len(shards))]
        modules[table] = {"weight": torch.cat(codes) * modules[table]["weight_scale"].float()}
    for module, parts in modules.items():
        if "weight_scale_2" in parts:  # ModelOpt's NVFP4, whose global scale multiplies
            divisor = 1 / parts["weight_scale_2"].double()
            parts |= {"weight_packed": parts.pop("weight"), "weight_global_scale": divisor}
        if parts.get("weight_scale", torch.empty(0)).ndim == 2 and _is_by_block(parts):
            parts["weight_scale_inv"] = parts.pop("weight_scale")
        if parts.keys() & {"weight_scale", "weight_scale_inv"}:
            parts = {"weight": dense(parts)} | {key: parts[key] for key in parts.keys() & {"bias"}}
        for part in parts.keys() - {"k_scale", "v_scale"}:
            state[f"{module}.{part}"] = parts[part].float()
    return state


def stack_experts(state, count):
    first = ".0.down_proj.weight"
    for experts in [name.removesuffix(first) for name in state if name.endswith(f"experts{first}")]:
        for stack, parts in {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}.items():
            each = [
                [state.pop(f"{experts}.{n}.{p}_proj.weight") for p in parts] for n in range(count)
            ]
            state[f"{experts}.{stack}"] = torch.stack([torch.cat(rows) for rows in each])


def _with_an_e4m3_cache(model, scale):
    def attend(module, query, key, value, mask, **options):
        key, value = (nearest_e4m3(tensor / scale).float() * scale for tensor in (key, value))
        return transformers.AttentionInterface()["sdpa"](module, query, key, value, mask, **options)

    transformers.AttentionInterface.register("e4m3", attend)
    model.config.get_text_config()._attn_implementation = "e4m3"
    return model


def load(folder, swap_b_and_a=False, e4m3_cache=False):
    config = json.loads((folder / "config.json").read_text())
    config.pop("quantization_config", None)
    state = {n: t for n, t in dequantized_state(folder).items() if not n.startswith("mtp.")}
    if swap_b_and_a:
        for b in [name for name in state if "in_proj_b" in name]:
            a = b.replace("in_proj_b", "in_proj_a")
            state[a], state[b] = state[b], state[a]
    model_class = getattr(transformers, config["architectures"][0])
    with no_init_weights():
        model = model_class(model_class.config_class(**config)).float().eval()
    stack_experts(state, getattr(model.config.get_text_config(), "num_experts", 0))
    state |= {name: t for name, t in model.state_dict().items() if not t.is_floating_point()}
    if config["tie_word_embeddings"]:
        state["lm_head.weight"] = state["model.embed_tokens.weight"]
    model.load_state_dict(state)
    if not e4m3_cache:
        return model
    (scale,) = {
        t.item()
        for name, t in stored_tensors(folder).items()
        if name.endswith(("k_scale", "v_scale"))
    }
    return _with_an_e4m3_cache(model, scale)


def in_fp16(model):
    """Transformers' own FP16, which keeps RoPE's frequencies in FP32."""
    model = copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.data = parameter.data.half()
    return model


@torch.no_grad()
def log_probabilities(model, token_ids, **inputs):
    """Row i is the distribution of token i + 1."""
    logits = model(input_ids=torch.tensor([token_ids]), use_cache=False, **inputs).logits
    return logits[0].float().log_softmax(dim=-1)
