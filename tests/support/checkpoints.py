"""Altered copies of a checkpoint."""

import json
import re
import shutil

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer

from inference_patches.synthetic.tokenizer import write_tokenizer
from inference_patches.synthetic.writer import random_tensor
from tests.oracles import model as oracle
from tests.oracles.attention import nearest_e4m3

LAYERS = "model.language_model.layers"
FINAL_NORM = r"language_model\.(norm|hyper_connection_mixer)\."
EMBEDDING_GAIN = 6
OVERFLOW = "\a"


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
    """A 16-bit MTP layer, whose names match the quantisation patterns as in published models.

    It guesses from the last token alone. Louder embeddings make that right about half the time.
    """

    def add(tensors, config):
        hidden = config["text_config"]["hidden_size"]
        config["text_config"]["mtp_num_hidden_layers"] = 1
        for name, tensor in oracle.dequantized_state(source).items():
            if name.startswith(f"{LAYERS}.3."):
                tensors[name.replace(f"{LAYERS}.3", "mtp.layers.0")] = tensor.bfloat16()
        tensors["model.language_model.embed_tokens.weight"] *= EMBEDDING_GAIN
        tensors["mtp.pre_fc_norm_embedding.weight"] = torch.zeros(hidden, dtype=torch.bfloat16)
        streams = config["text_config"].get("hc_count", 1)
        tensors["mtp.pre_fc_norm_hidden.weight"] = torch.zeros(streams * hidden).bfloat16()
        for name in [name for name in tensors if re.search(FINAL_NORM, name)]:
            tensors[name.replace("model.language_model", "mtp")] = tensors[name].clone()
        join = 32 * torch.eye(hidden, 2 * hidden, dtype=torch.bfloat16)
        if streams == 1:
            tensors["mtp.fc.weight"] = join
        else:
            for part, half in zip(("embedding", "hidden"), join.chunk(2, dim=1), strict=True):
                tensors[f"mtp.fc_{part}.weight"] = half.contiguous()

    return altered(source, folder, add)


def with_an_overflow(source, folder):
    """One neuron's gate and up are both 400 at the token OVERFLOW, and far less at any other."""
    token = Tokenizer.from_file(str(source / "tokenizer.json")).encode(OVERFLOW).ids

    def amplify(tensors, config):
        state, mlp = oracle.dequantized_state(source), f"{LAYERS}.0.mlp"
        embedding = tensors["model.language_model.embed_tokens.weight"]
        embedding[:, 0], embedding[token, 0] = 0, 1000  # which the norm makes 16
        tensors[f"{LAYERS}.0.post_attention_layernorm.weight"][0] = 0
        for name in [name for name in tensors if name.startswith(mlp)]:
            del tensors[name]
        gate, up, down = (state[f"{mlp}.{part}_proj.weight"] for part in ("gate", "up", "down"))
        gate[0], up[0], down[:, 0] = 0, 0, 0
        gate[0, 0] = up[0, 0] = 25
        for part, matrix in {"gate": gate, "up": up, "down": down}.items():
            tensors[f"{mlp}.{part}_proj.weight"] = matrix.bfloat16()

    return altered(source, folder, amplify)


def unquantized(source, folder):
    def dequantize(tensors, config):
        del config["quantization_config"]
        tensors.clear()
        tensors |= {name: t.half() for name, t in oracle.dequantized_state(source).items()}

    return altered(source, folder, dequantize)


def text_only(source, folder):
    """As transformers saves the text model by itself."""

    def export(tensors, config):
        for name in list(tensors):
            tensor = tensors.pop(name)
            if ".visual." not in name:
                tensors[name.replace("model.language_model.", "model.")] = tensor
        quantization = json.dumps(config["quantization_config"]).replace("language_model.", "")
        text = config["text_config"]
        config.clear()
        config |= text | {"architectures": ["Qwen3_5ForCausalLM"], "tie_word_embeddings": False}
        config["quantization_config"] = json.loads(quantization)

    return altered(source, folder, export)


def for_online_fp8(source, folder):
    """In BF16, and for the oracle with its large linears rounded to FP8, a scale for each row."""
    rounded = {}

    def dequantize(tensors, config):
        config.pop("quantization_config", None)
        tensors.clear()
        tensors |= {name: t.bfloat16() for name, t in oracle.dequantized_state(source).items()}
        for name in [name for name in tensors if re.search(r"(_proj|_qkv|_z)\.weight$", name)]:
            matrix = tensors[name].float()
            scales = (matrix.abs().amax(dim=1, keepdim=True) / 448).bfloat16().float()
            rounded[name] = nearest_e4m3(matrix / scales).float() * scales

    return with_dequantized(altered(source, folder, dequantize), rounded)


def with_dequantized(folder, matrices):
    (folder / oracle.DEQUANTIZED).parent.mkdir(exist_ok=True)
    save_file(matrices, folder / oracle.DEQUANTIZED)
    return folder


def small_mistral(folder, **settings):
    return small_decoder(folder, "Mistral", **{"sliding_window": None} | settings)


def small_decoder(folder, family, **settings):
    sizes = {
        "hidden_size": 256,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "vocab_size": 1000,
    }
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 1024}
    config = getattr(transformers, f"{family}Config")(**sizes | heads | settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    generator = torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 2:
            parameter.data = random_tensor(name, parameter.shape, generator)
    model.half().save_pretrained(folder)
    write_tokenizer(folder, 1000)
    return folder
