"""vLLM's CPU worker, with PyTorch in the places where it would call a compiled kernel."""

import ctypes
from typing import Any

import torch
from vllm.model_executor.layers import utils as layer_utils
from vllm.utils import cpu_triton_utils
from vllm.v1.worker import mamba_utils
from vllm.v1.worker.cpu_worker import CPUWorker

from inference_patches.hosts.vllm import patching
from inference_patches.hosts.vllm.platform import unpacked


def _map_slots(
    tokens: int,
    max_tokens: int,
    query_starts: torch.Tensor,
    positions: torch.Tensor,
    block_table: torch.Tensor,
    table_stride: int,
    block_size: int,
    slots: torch.Tensor,
    **constants: int,
) -> None:
    request = torch.repeat_interleave(query_starts.diff())
    positions = positions[:tokens]
    blocks = block_table[request, positions // block_size]
    slots[:tokens] = blocks * block_size + positions % block_size
    slots[tokens:max_tokens] = constants["PAD_ID"]


def _copy_states(sources: torch.Tensor, targets: torch.Tensor, sizes: torch.Tensor) -> None:
    for copy in zip(targets.tolist(), sources.tolist(), sizes.tolist(), strict=True):
        ctypes.memmove(*copy)


def _keep_weight(layer: Any, remove_weight: bool) -> None:
    layer.cpu_linear = torch.nn.functional.linear


def use_references() -> None:
    torch.compiler.set_stance("force_eager")  # the sampler would spend 20 s in a C++ compiler
    slot_mapping = type(cpu_triton_utils.compute_slot_mapping_kernel)(_map_slots)
    patching.replace(cpu_triton_utils, "compute_slot_mapping_kernel", slot_mapping, __name__)
    patching.replace(mamba_utils, "batch_memcpy", _copy_states, __name__)
    patching.replace(layer_utils, "dispatch_cpu_unquantized_gemm", _keep_weight, __name__)


class ReferenceWorker(CPUWorker):
    def init_device(self) -> None:
        use_references()
        unpacked.keep()
        super().init_device()
