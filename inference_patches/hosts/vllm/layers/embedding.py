"""The embedding table in pinned host memory. A token reads one row of it over PCIe."""

from typing import Any

from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.utils.torch_utils import get_accelerator_view_from_cpu_tensor

from inference_patches.plan import Plan


def route(model: Any, plan: Plan) -> None:
    """Once it is loaded, and before vLLM measures what is left for the cache."""
    for name, table in model.named_modules():
        if not (name.endswith("embed_tokens") and isinstance(table, VocabParallelEmbedding)):
            continue
        table.routes_taken = {"embedding": plan.embedding}
        if table.weight.is_cuda and not plan.embedding.reason:
            pinned = table.weight.new_empty(table.weight.shape, device="cpu", pin_memory=True)
            table.pinned = pinned.copy_(table.weight.data)  # the view does not keep it alive
            table.weight.data = get_accelerator_view_from_cpu_tensor(pinned)
