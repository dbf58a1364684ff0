"""Makes vLLM load each tensor from the file that the index names, even one too large to map.

Until its own reader follows the index.
"""

import functools
import itertools
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import torch
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.model_loader import default_loader

from inference_patches.checkpoints import names, partial_download, shards
from inference_patches.checkpoints.selection import Selection
from inference_patches.checkpoints.text_config import TextConfig
from inference_patches.hosts.vllm import patching

_READERS = ("safetensors", "multi_thread_safetensors", "fastsafetensors", "instanttensor")
_CAST_TO_FP16 = "torch.bfloat16 into parameter with dtype torch.float16"
_shards: dict[str, shards.Shard] = {}  # that are about to be read, by their paths


def _selection() -> Selection:
    if (config := get_current_vllm_config_or_none()) is None:
        return Selection()
    media, speculation = config.model_config.multimodal_config, config.speculative_config
    return Selection(
        vision=bool(media) and any(map(media.get_limit_per_prompt, ("image", "video"))),
        draft=bool(speculation) and speculation.method == "mtp",
    )


def _whole_shards(choose: Any, files: list[str], folder: str, index: str) -> list[str]:
    if index != shards.INDEX or not all(file.endswith(".safetensors") for file in files):
        return list(choose(files, folder, index))
    loads = _selection().loads
    _shards.clear()
    for shard in shards.read(Path(folder), loads):
        if any(map(loads, shard.taken)) and (
            (Path(folder) / index).exists() or shard.file in map(Path, files)
        ):
            partial_download.check(shard, loads)
            _shards[str(shard.file)] = shard
    return list(_shards)


def _needs_our_reader(files: list[str]) -> bool:
    """vLLM would load a stale copy over the right one, or fail to map the file."""
    memory = psutil.virtual_memory().total
    return all(file in _shards for file in files) and any(
        len(shard.taken) < len(shard.headers) or shard.file.stat().st_size > memory // 2
        for shard in map(_shards.__getitem__, files)
    )


def _read(
    read: Any, files: list[str], *args: Any, **kwargs: Any
) -> Iterator[tuple[str, torch.Tensor]]:
    if _needs_our_reader(files):
        return itertools.chain.from_iterable([_shards[file].tensors() for file in files])
    return iter(read(files, *args, **kwargs))


def _wanted(choose: Any, files: list[str], is_unused: Any) -> list[str]:
    if _needs_our_reader(files):
        return files
    return list(choose(files, lambda name: is_unused(name) and is_unused(names.bare(name))))


def _respelt(weights_of: Any, loader: Any, model_config: Any, model: Any) -> Any:
    """The checks take a tensor under any root. Until vLLM's Qwen models do too."""
    weights = weights_of(loader, model_config, model)
    if not TextConfig.read(vars(model_config.hf_text_config)).has_gdn_layers:
        return weights
    has_tower = hasattr(model_config.hf_config, "vision_config")
    return ((names.as_qwen_publishes(name, has_tower), tensor) for name, tensor in weights)


def install() -> None:
    in_loader = functools.partial(patching.wrap, default_loader)
    in_loader("filter_duplicate_safetensors_files")(_whole_shards)
    patching.wrap(default_loader.DefaultModelLoader, "get_all_weights")(_respelt)
    for reader in _READERS:
        in_loader(f"{reader}_weights_iterator")(_read)
    in_loader("filter_safetensors_files_by_weight_name")(_wanted)  # which maps each file again
    # vLLM would warn of every tensor of a BF16 checkpoint.
    logging.getLogger("vllm.model_executor.models.utils").addFilter(
        lambda record: not record.getMessage().endswith(_CAST_TO_FP16)
    )
