"""In a worker: copies a block of all layers through one view of the cache.

vLLM works out a view for each layer at every copy, which takes a millisecond, and a reply's tail
is copied every few rounds. Until it keeps those views.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from vllm.v1.worker.gpu import model_runner

from inference_patches.hosts.vllm import patching


@functools.lru_cache(maxsize=1)
def joined(caches: tuple[torch.Tensor, ...], blocks: int) -> Sequence[torch.Tensor]:
    """[block, layer, byte], if all lie in one allocation, a layer after another."""
    storage = caches[0].untyped_storage()
    pages = {cache.stride(0) * cache.itemsize * (len(cache) // blocks) for cache in caches}
    layer = blocks * (page := max(pages))
    is_one = len(pages) == 1 and layer > 0 and storage.nbytes() % layer == 0
    offsets = (cache.data_ptr() - storage.data_ptr() for cache in caches)
    if not (is_one and all(0 <= at < storage.nbytes() and at % layer < page for at in offsets)):
        return caches
    whole = caches[0].new_empty(0, dtype=torch.uint8).set_(storage)
    return [whole.view(-1, blocks, page).transpose(0, 1)]


def _through_one_view(copy: Any, caches: Any, blocks: int, copies: Any) -> None:
    copy(joined(tuple(caches), blocks), blocks, copies)


def install() -> None:
    patching.wrap(model_runner, "copy_kv_cache_blocks_inplace")(_through_one_view)
