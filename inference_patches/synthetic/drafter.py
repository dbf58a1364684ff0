"""Writes a DFlash2 drafter of random weights."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from inference_patches.checkpoints import drafter
from inference_patches.synthetic.shapes import DrafterShape, ModelShape
from inference_patches.synthetic.writer import random_tensor


def config_of(shape: DrafterShape, target: ModelShape) -> dict[str, Any]:
    return {
        "architectures": [drafter.ARCHITECTURE],
        "model_type": "qwen3",
        "dtype": "bfloat16",
        "vocab_size": target.vocabulary,
        "hidden_size": target.hidden,
        "intermediate_size": shape.mlp,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "num_hidden_layers": shape.layers,
        "num_target_layers": target.layers,
        "layer_types": ["sliding_attention"] * shape.layers,
        "use_sliding_window": True,
        "sliding_window": shape.window,
        "is_causal": False,
        "num_attention_heads": shape.query_heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": 128,
        "max_position_embeddings": target.context,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7},
        "tie_word_embeddings": False,
        "dflash_config": {
            "block_size": 8,
            "mask_token_id": target.vocabulary - 1,
            "target_layer_ids": list(shape.target_layers),
            "conv_kernel_size": 2,
            "conv_group_size": 16,
            "selector_rank": shape.selector_rank,
            "selector_top_k": 16,
        },
    }


def _random(name: str, size: torch.Size, generator: torch.Generator) -> torch.Tensor:
    if name.endswith("base_kernel"):
        return 0.5 + torch.randn(size, generator=generator, device=generator.device) / 4
    values = random_tensor(name, size, generator)
    return values + 1 if len(size) == 1 else values  # its norms multiply by the weight itself


def write_drafter(
    folder: Path, shape: DrafterShape, target: ModelShape, device: torch.device | str = "cpu"
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    config, generator = config_of(shape, target), torch.Generator(device).manual_seed(0)
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    tensors = {
        name: _random(name, torch.Size(size), generator).bfloat16().cpu()
        for name, size in drafter.sizes(config).items()
    }
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
