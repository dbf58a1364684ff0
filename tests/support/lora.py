"""A LoRA adapter as PEFT saves it, and the oracle with that adapter merged in."""

import json

import torch
from safetensors.torch import save_file

from tests.oracles import model as oracles

RANK = 8
TARGETS = [
    *("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"),
    *("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj"),
]
# What stands before `layers`, in an adapter of the whole model and of its text model alone.
WHOLE, TEXT_ONLY = "model.language_model", "model"


def write(checkpoint, folder, root=WHOLE):
    """Returns the merged oracle."""
    model, tensors, generator = oracles.load(checkpoint), {}, torch.Generator().manual_seed(0)
    for name, layer in model.model.language_model.named_modules():
        if name.rpartition(".")[2] in TARGETS:
            rows, columns = layer.weight.shape
            a = (torch.randn(RANK, columns, generator=generator) * columns**-0.5).half()
            b = (torch.randn(rows, RANK, generator=generator) * 0.1).half()
            layer.weight.data += b.float() @ a.float()
            stem = f"base_model.model.{root}.{name}"
            tensors |= {f"{stem}.lora_A.weight": a, f"{stem}.lora_B.weight": b}
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": TARGETS}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return model
