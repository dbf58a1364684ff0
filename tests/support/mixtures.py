"""Small mixtures of experts with random weights: a Qwen3.5-style one, and Flash-Next."""

from dataclasses import replace

from inference_patches.synthetic.shapes import DEMO, Mixture
from tests.oracles.model import stack_experts
from tests.support import layouts
from tests.support.checkpoints import altered, with_draft_layer

QWEN = replace(DEMO, mlp=128, nvfp4_layers=4, mixture=Mixture(8, 6))
# Hyper-connections and experts of the real size.
REAL_SIZED = replace(DEMO, hidden=2560, mlp=640, query_heads=8, mixture=Mixture(16, 10, 2048))
# A prompt of 40 tokens already exceeds its indexer's budget.
TINY = replace(DEMO, mlp=128, mixture=Mixture(8, 3, indexer_budget=32))
LONG = replace(TINY, context=262144 + 64, mixture=Mixture(8, 3, indexer_budget=2048))


def with_stacked_experts(source, folder):
    """As Qwen publishes 16-bit ones."""
    return altered(
        source, folder, lambda tensors, c: stack_experts(tensors, c["text_config"]["num_experts"])
    )


def as_published(source, folder):
    """ModelOpt's NVFP4 in the routed experts alone, and a 16-bit draft layer."""
    rules = {r"\.experts\.": "nvfp4", "": None}
    modelopt = layouts.write("modelopt NVFP4", source, folder / "modelopt", rules)
    return with_draft_layer(modelopt, folder / "published")
