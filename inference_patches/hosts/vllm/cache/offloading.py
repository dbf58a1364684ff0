"""Host memory as a second cache: `--kv-offloading-size`, through vLLM's simple connector.

That one pins ordinary memory, where vLLM's default needs as much of /dev/shm, and a compiled copy.
"""

import os
from typing import Any, NamedTuple

import torch
from vllm.config import VllmConfig

from inference_patches.hosts.vllm import patching

_CONNECTOR = "SimpleCPUOffloadConnector"


def host_pool(connector: Any) -> Any:
    """The scheduler's record of the blocks in host memory, or None."""
    return getattr(getattr(connector, "scheduler_manager", None), "cpu_block_pool", None)


class _Direction(NamedTuple):
    sources: dict[str, torch.Tensor]  # [block, byte]
    targets: dict[str, torch.Tensor]
    stream: torch.cuda.Stream


def _direction(sources: Any, targets: Any, stream: Any, src_access_order: int) -> _Direction:
    return _Direction(sources, targets, stream)


def _copy_blocks(sources: list[int], targets: list[int], direction: _Direction) -> None:
    """On vLLM's thread for copies. Its own takes cuMemcpyBatchAsync, which needs driver 570."""
    with torch.inference_mode(), torch.cuda.stream(direction.stream):
        for name, source in direction.sources.items():
            target = direction.targets[name]
            torch._foreach_copy_(
                [target[block] for block in targets],
                [source[block] for block in sources],
                non_blocking=True,
            )


def _without_the_evicted(
    complete: Any, manager: Any, on_card: Any, on_host: Any, meta: Any
) -> None:
    """An overflow evicts blocks that are being stored. Until vLLM expects that."""
    card, host = manager._gpu_block_pool, manager.cpu_block_pool
    whole = []
    for at, (source, target) in enumerate(zip(on_card, on_host, strict=True)):
        if card.blocks[source].block_hash:
            whole.append(at)
        else:
            card.free_blocks([card.blocks[source]])
            host.free_blocks([host.blocks[target]])
    complete(manager, *(each and [each[at] for at in whole] for each in (on_card, on_host, meta)))


def _fit_the_connector() -> None:
    from vllm.distributed.kv_transfer.kv_connector.v1 import simple_cpu_offload_connector as simple
    from vllm.v1.simple_kv_offload import copy_backend

    patching.replace(copy_backend, "build_params", _direction, __name__)
    patching.replace(copy_backend, "copy_blocks", _copy_blocks, __name__)
    completion = patching.wrap(simple.SimpleCPUOffloadScheduler, "_process_store_completion")
    completion(_without_the_evicted)
    # Until it says that a store lets go of blocks: a full cache would preempt in the meantime.
    connector = simple.SimpleCPUOffloadConnector
    patching.replace(
        connector, "has_pending_block_frees", connector.has_pending_push_work, __name__
    )


def _off_at_zero(configure: Any, config: Any) -> None:
    """Until vLLM can be told to offload nothing."""
    if config.cache_config.kv_offloading_size != 0:
        configure(config)


def _unless_only_offloading(check: Any, config: Any) -> None:
    """For rules about another machine's cache. Until vLLM tells that from offloading.

    They would let any client send image embeddings, and refuse torch's expandable segments.
    """
    transfer = config.kv_transfer_config
    if not transfer or transfer.kv_connector != _CONNECTOR:
        check(config)


def install() -> None:
    os.environ.setdefault("VLLM_USE_SIMPLE_KV_OFFLOAD", "1")
    patching.wrap(VllmConfig, "_post_init_kv_transfer_config")(_off_at_zero)
    for rule in ("_resolve_mm_embedding_inputs", "_verify_kv_transfer_compat"):
        patching.wrap(VllmConfig, rule)(_unless_only_offloading)
    _fit_the_connector()
