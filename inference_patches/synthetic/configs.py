"""The JSON files of a made-up Qwen3.8 checkpoint in compressed-tensors' mixed format."""

import re
from typing import Any

from inference_patches.checkpoints import names
from inference_patches.synthetic.shapes import ModelShape

Json = dict[str, Any]
_PATCHES = {"patch_size": 16, "temporal_patch_size": 2}


_FLASH_NEXT = {
    "output_gate_type": "sigmoid",
    **{"hc_count": 4, "hc_lowrank": 320},
    **{"ple_layer_ids": [2], "ple_embedding_dtype": "float8_e4m3fn"},
    **{"ngram_vocab_size_base": 1000, "split_ngram_parts": 4},
    **{"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128},
    "indexer_compress_ratio": 4,
}


def _family(shape: ModelShape) -> tuple[str, str, Json]:
    """The name of its classes, its model type, and what it adds to the text model's config."""
    if (mixture := shape.mixture) is None:
        return "Qwen3_5", "qwen3_5", {"intermediate_size": shape.mlp}
    experts = {"num_experts": mixture.experts, "num_experts_per_tok": mixture.choices}
    experts |= {"moe_intermediate_size": shape.mlp, "shared_expert_intermediate_size": shape.mlp}
    if mixture.indexer_budget is None:
        return "Qwen3_5Moe", "qwen3_5_moe", experts
    return (
        "Qwen4Exp",
        "qwen4_exp",
        experts | _FLASH_NEXT | {"indexer_budget": mixture.indexer_budget},
    )


def model_config(shape: ModelShape, token_ids: dict[str, int]) -> Json:
    name, model_type, particulars = _family(shape)
    text = particulars | {
        "model_type": f"{model_type}_text",
        "dtype": "bfloat16",
        "vocab_size": shape.vocabulary,
        "hidden_size": shape.hidden,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "num_hidden_layers": shape.layers,
        "layer_types": [
            "full_attention" if layer % 4 == 3 else "linear_attention"
            for layer in range(shape.layers)
        ],
        "num_attention_heads": shape.query_heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": 256,
        "linear_num_key_heads": shape.gdn_key_heads,
        "linear_num_value_heads": shape.gdn_value_heads,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "mamba_ssm_dtype": "float32",
        "max_position_embeddings": shape.context,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_section": [11, 11, 10],
            "mrope_interleaved": True,
        },
        "eos_token_id": token_ids["<|im_end|>"],
    }
    if shape.has_draft_layer:
        text["mtp_num_hidden_layers"] = 1
    vision = {
        "depth": 1,
        "hidden_size": 128,
        "intermediate_size": 128,
        "num_heads": 4,
        "out_hidden_size": shape.hidden,
        "num_position_embeddings": 64,
        "spatial_merge_size": 2,
        "deepstack_visual_indexes": [],
        **_PATCHES,
    }
    return {
        "architectures": [f"{name}ForConditionalGeneration"],
        "model_type": model_type,
        "dtype": "bfloat16",
        "tie_word_embeddings": False,
        "text_config": text,
        "vision_config": vision,
        "image_token_id": token_ids["<|image_pad|>"],
        "video_token_id": token_ids["<|video_pad|>"],
        "vision_start_token_id": token_ids["<|vision_start|>"],
        "vision_end_token_id": token_ids["<|vision_end|>"],
    }


def preprocessor_configs() -> dict[str, Json]:
    """By file name."""
    shared = {
        "processor_class": "Qwen3VLProcessor",
        "size": {"shortest_edge": 64 * 64, "longest_edge": 256 * 256},
        "merge_size": 2,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
        **_PATCHES,
    }
    return {
        "preprocessor_config.json": shared | {"image_processor_type": "Qwen2VLImageProcessor"},
        "video_preprocessor_config.json": shared
        | {"video_processor_type": "Qwen3VLVideoProcessor"},
    }


def format_patterns(shape: ModelShape) -> dict[str, list[str]]:
    """Regular expressions for the modules of each format. The first that matches wins."""
    if shape.mixture and shape.mixture.indexer_budget:
        return {"fp8": [], "nvfp4": [r".*mlp\.experts\.\d+\.(gate|up|down)_proj$"]}
    mlp = r"mlp\..*\.(gate|up|down)_proj$" if shape.mixture else r"mlp\.(gate|up|down)_proj$"
    fp8_layers = "|".join(map(str, range(shape.nvfp4_layers, shape.layers)))
    fp8 = [
        r".*self_attn\.(q|k|v|o)_proj$",
        r".*linear_attn\.(in_proj_qkv|in_proj_z|out_proj)$",
        rf".*layers\.({fp8_layers})\.{mlp}",
    ]
    head = [".*lm_head"]
    return {"fp8": fp8 + head * shape.fp8_head, "nvfp4": [f".*{mlp}"] + head * shape.nvfp4_head}


def format_of(module: str, patterns: dict[str, list[str]]) -> str | None:
    if names.is_draft(module):  # 16-bit as published, whatever the patterns say
        return None
    return next((f for f in patterns if any(re.match(p, module) for p in patterns[f])), None)


def quantization_config(
    patterns: dict[str, list[str]], unquantized_linears: list[str], kv_cache_scheme: bool = False
) -> Json:
    targets = {format: [f"re:{each}" for each in patterns[format]] for format in patterns}
    fp8 = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": False}
    fp4 = fp8 | {"num_bits": 4, "strategy": "tensor_group", "group_size": 16}
    groups = {
        "group_0": {
            "format": "float-quantized",
            "targets": targets["fp8"],
            "weights": fp8 | {"strategy": "channel"},
            "input_activations": fp8 | {"strategy": "token", "dynamic": True},
        },
        "group_1": {
            "format": "nvfp4-pack-quantized",
            "targets": targets["nvfp4"],
            "weights": fp4,
            "input_activations": fp4 | {"dynamic": "local"},
        },
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {name: group for name, group in groups.items() if group["targets"]},
        "ignore": unquantized_linears,
        "kv_cache_scheme": fp8 | {"strategy": "tensor"} if kv_cache_scheme else None,
    }
