"""A 4-layer BF16 Flash-Next of random weights, with hyper-connections of the real size."""

import copy
import dataclasses
import json

import torch

from inference_patches.synthetic import configs, shapes, tokenizer, writer

# Every expert is chosen, so that BF16 cannot flip a choice and drown the comparison.
_SHAPE = dataclasses.replace(
    shapes.DEMO, hidden=2560, mlp=256, query_heads=8, mixture=shapes.Mixture(8, 8, 2048)
)


def write(folder):
    """Returns transformers' model with the same weights, in FP32."""
    from transformers import Qwen4ExpConfig, Qwen4ExpForConditionalGeneration

    config = configs.model_config(_SHAPE, tokenizer.write_tokenizer(folder, _SHAPE.vocabulary))
    del config["text_config"]["ple_embedding_dtype"]  # its table is BF16 too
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
        from inference_patches.hosts.vllm.platform import peer_guard

        channel = peer_guard.open_channel()
        if channel.rank == 1:
            channel.generations().add_(1000)  # no peer will recognise what it sends
            channel.set_patience(60)
