"""The embedding table: its lookup, and its place in pinned host memory, which saves a card's."""

from typing import Any

import torch
from vllm.model_executor.layers import vocab_parallel_embedding as vllms
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.utils.torch_utils import get_accelerator_view_from_cpu_tensor

from inference_patches.hosts.vllm import patching
from inference_patches.plan import Plan

_INDEXED_TOKENS = range(4, 17)


def _all_rows_at_once(look_up: Any, method: Any, layer: Any, ids: torch.Tensor) -> Any:
    """For up to 16 tokens torch's embedding reads one row after another."""
    is_faster = layer.weight.dtype == torch.float16 and ids.numel() in _INDEXED_TOKENS
    return layer.weight[ids] if is_faster else look_up(method, layer, ids)


def _within_the_share(mask: Any, ids: torch.Tensor, start: int, end: int, *added: int) -> Any:
    """vLLM's formula would have every rank start Inductor, for this alone."""
    _, added_start, added_end = added
    if added_end > added_start or end <= start:
        return mask(ids, start, end, *added)
    own = (shifted := ids - start).clamp(0, end - start - 1)
    return own, own != shifted


def install() -> None:
    """Until vLLM's own kernel for this runs on a V100."""
    patching.wrap(vllms.UnquantizedEmbeddingMethod, "embedding")(_all_rows_at_once)
    patching.wrap(vllms, "get_masked_input_and_mask")(_within_the_share)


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
