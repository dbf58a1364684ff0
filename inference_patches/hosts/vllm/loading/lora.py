"""Refuses a LoRA adapter that matches no layer. Until vLLM does: it would serve the base model."""

from typing import Any

from vllm.lora.worker_manager import WorkerLoRAManager
from vllm.model_executor.models.utils import get_pp_missing_layer_names

from inference_patches.errors import CheckpointError
from inference_patches.hosts.vllm import patching


def _takes_any(manager: Any, names: set[str]) -> bool:
    def spellings(layer: str) -> list[str]:
        return [layer, layer.removeprefix("model."), *manager._get_text_lora_names(layer)]

    parts = (part for packed in manager.packed_modules.values() for part in packed)
    # Another pipeline stage holds whatever lies below a missing layer.
    missing = (name.rstrip(".") for name in get_pp_missing_layer_names(manager.model))
    own = [*manager.modules, *parts, *missing]
    prefixes = tuple(f"{name}." for layer in own for name in spellings(layer))
    return any(f"{name}.".startswith(prefixes) for name in names)


def _load(load: Any, worker: Any, request: Any) -> Any:
    adapter, manager = load(worker, request), worker._adapter_manager
    if not _takes_any(manager, {*adapter.loras, *(adapter.modules_to_save or ())}):
        raise CheckpointError(
            f"The LoRA adapter {request.lora_name} would change nothing: it has "
            f"{min(adapter.loras, default='no layer')}, and this model's layers are named as "
            f"{min(manager.modules, default='none')}. Take an adapter of this model, and check "
            "--lora-target-modules."
        )
    return adapter


def refuse_idle_adapters() -> None:
    patching.wrap(WorkerLoRAManager, "_load_adapter")(_load)
