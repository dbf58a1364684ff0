"""vLLM's own all-reduce for small tensors is compiled, so ours stands in. NCCL keeps the rest."""

from typing import Any

import torch
from vllm.distributed import get_tp_group
from vllm.distributed.device_communicators.cuda_communicator import CudaCommunicator
from vllm.distributed.device_communicators.pynccl_wrapper import NCCLLibrary
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from inference_patches.hosts.vllm import machine
from inference_patches.hosts.vllm.patches import peer_guard
from inference_patches.ops import all_reduce


def accept_older_nccl() -> None:
    """Torch 2.10's lacks two calls for sleep mode, for which vLLM would silently drop all of it."""
    NCCLLibrary.exported_functions = [
        function
        for function in NCCLLibrary.exported_functions
        if function.name not in ("ncclCommSuspend", "ncclCommResume")
    ]


class VoltaCommunicator(CudaCommunicator):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        accept_older_nccl()
        super().__init__(*args, **kwargs)

    def all_reduce(self, input_: torch.Tensor) -> Any:
        channel = peer_guard.open_channel()
        is_small = input_.ndim > 1 and len(input_) <= all_reduce.MAX_FAST_TOKENS
        if channel and is_small and self.ranks == get_tp_group().ranks:
            rows = input_.flatten(1)
            # The n-gram table's bytes, each of which one rank holds. FP16 has them exactly.
            rows = rows.half() if rows.dtype == torch.int8 else rows
            if not all_reduce.refusal(rows):
                total = rows.new_empty(rows.shape)
                all_reduce.reduce_into(total, rows, channel)
                return total.to(input_.dtype).view_as(input_)
        return super().all_reduce(input_)


def open_for(model: torch.nn.Module) -> None:
    if get_tp_group().world_size == 1:
        return
    for module in model.modules():
        if isinstance(module, VocabParallelEmbedding):
            module.use_fused_embedding = False  # a compiled operator
    route = "host (a CPU has no peer memory)"
    if machine.has_gpu():
        all_reduce.prepare(torch.device("cuda", torch.cuda.current_device()))
        channel = peer_guard.tensor_parallel_channel()
        route = f"host ({channel})" if isinstance(channel, str) else "peer memory"
    vars(model)["routes_taken"] = {"small collectives": route}
