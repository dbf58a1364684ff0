"""A 4-layer BF16 Flash-Next of random weights, with hyper-connections of the real size."""

import copy
import dataclasses
import json

import torch

from inference_patches.checkpoints import configs, shapes, tokenizer, writer

_SHAPE = dataclasses.replace(shapes.DEMO, hidden=2560, query_heads=8, kv_heads=2)
_TEXT = {
    "model_type": "qwen4_exp_text",
    "output_gate_type": "sigmoid",
    **{"hc_count": 4, "hc_lowrank": 320},
    # Every expert is chosen, so that BF16 cannot flip a choice and drown the comparison.
    **{"num_experts": 8, "num_experts_per_tok": 8},
    **{"moe_intermediate_size": 256, "shared_expert_intermediate_size": 256},
    **{"ple_layer_ids": [2], "ngram_vocab_size_base": 1000, "split_ngram_parts": 4},
    **{"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128},
    **{"indexer_budget": 2048, "indexer_compress_ratio": 4},
}


def write(folder):
    """Returns transformers' model with the same weights, in FP32."""
    from transformers import Qwen4ExpConfig, Qwen4ExpForConditionalGeneration

    config = configs.model_config(_SHAPE, tokenizer.write_tokenizer(folder, _SHAPE.vocabulary))
    config |= {"architectures": ["Qwen4ExpForConditionalGeneration"], "model_type": "qwen4_exp"}
    config["text_config"] |= _TEXT
    model = Qwen4ExpForConditionalGeneration(Qwen4ExpConfig(**copy.deepcopy(config)))
    model = model.float().eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        size = parameter.flatten(0, 1).shape if ".experts." in name else parameter.shape
        parameter.copy_(writer.random_tensor(name, size, generator).bfloat16().view_as(parameter))
    copy.deepcopy(model).bfloat16().save_pretrained(folder)
    for file, document in (configs.preprocessor_configs() | {"config.json": config}).items():
        (folder / file).write_text(json.dumps(document))
    return model


class LoseRankOne:
    """A vLLM worker extension."""

    def lose_rank_one(self):
        from inference_patches.hosts.vllm import peer_guard

        channel = peer_guard.tensor_parallel_channel()
        if channel.rank == 1:
            channel.generations().add_(1000)  # no peer will recognise what it sends
            channel.set_patience(60)
