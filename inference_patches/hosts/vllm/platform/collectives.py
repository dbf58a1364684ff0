"""vLLM's own all-reduce for small tensors is compiled, so ours stands in. NCCL keeps the rest."""

from typing import Any

import torch
from vllm.distributed import get_tp_group
from vllm.distributed.device_communicators.cuda_communicator import CudaCommunicator
from vllm.distributed.device_communicators.pynccl_wrapper import NCCLLibrary
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from inference_patches.hosts.vllm import patching
from inference_patches.hosts.vllm.platform import peer_guard
from inference_patches.ops import all_reduce
from inference_patches.plan import Plan


def accept_older_nccl() -> None:
    """Torch 2.10's lacks two calls for sleep mode, for which vLLM would silently drop all of it."""
    lacking = "ncclCommSuspend", "ncclCommResume"
    kept = [function for function in NCCLLibrary.exported_functions if function.name not in lacking]
    patching.replace(NCCLLibrary, "exported_functions", kept, __name__)


class VoltaCommunicator(CudaCommunicator):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        accept_older_nccl()
        super().__init__(*args, **kwargs)

    def all_reduce(self, input_: torch.Tensor) -> Any:
        if input_.ndim > 1 and self.ranks == get_tp_group().ranks:
            rows = input_.flatten(1)
            # The n-gram table's bytes, each of which one rank holds. FP16 has them exactly.
            rows = rows.half() if rows.dtype == torch.int8 else rows
            if channel := peer_guard.channel_to_sum(rows):
                total = rows.new_empty(rows.shape)
                all_reduce.reduce_into(total, rows, channel)
                return total.to(input_.dtype).view_as(input_)
        return super().all_reduce(input_)


def after_load(model: torch.nn.Module, plan: Plan) -> None:
    if not plan.replaces_small_collectives:
        return
    for module in model.modules():
        if isinstance(module, VocabParallelEmbedding):
            module.use_fused_embedding = False  # a compiled operator
    vars(model).setdefault("routes_taken", {})["small collectives"] = plan.peer_memory
