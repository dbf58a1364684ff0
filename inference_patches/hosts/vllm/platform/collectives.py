"""Small sums, and the gathers of a draft's graph, go on the peer channel. NCCL keeps the rest."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from typing import Any

import torch
from vllm.distributed import get_tp_group
from vllm.distributed.device_communicators.cuda_communicator import CudaCommunicator
from vllm.distributed.device_communicators.pynccl_wrapper import NCCLLibrary
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from inference_patches.errors import SetupError
from inference_patches.hosts.vllm import patching
from inference_patches.hosts.vllm.log import logger
from inference_patches.hosts.vllm.platform import peer_guard
from inference_patches.ops import all_gather, all_reduce
from inference_patches.plan import Plan
from inference_patches.runtime.ranks import link_trial

MEETING_SECONDS = 120
_MOST_GATHERED_BYTES = 1 << 20  # of a rank; 64 drafts' activations are a third of it
_CURE = (
    "Try NCCL_P2P_DISABLE=1, and between machines name their network in NCCL_SOCKET_IFNAME. "
    f"Otherwise: {link_trial.CURE}"
)


def accept_older_nccl() -> None:
    """vLLM would drop all of NCCL in silence, until torch's has these two calls for sleep mode."""
    lacking = "ncclCommSuspend", "ncclCommResume"
    kept = [function for function in NCCLLibrary.exported_functions if function.name not in lacking]
    patching.replace(NCCLLibrary, "exported_functions", kept, __name__)


@contextlib.contextmanager
def meeting() -> Iterator[None]:
    """Of ranks through NCCL, which may wait for ever. Only the end of the process stops it."""

    def give_up() -> None:
        logger.error("The ranks could not exchange values in %d s. %s", MEETING_SECONDS, _CURE)
        os._exit(1)

    (timer := threading.Timer(MEETING_SECONDS, give_up)).start()
    try:
        yield
    except RuntimeError as error:
        raise SetupError(f"The ranks could not exchange values: {error}. {_CURE}") from error
    finally:
        timer.cancel()


class VoltaCommunicator(CudaCommunicator):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        accept_older_nccl()
        with meeting():
            super().__init__(*args, **kwargs)
            if self.unique_name.startswith("tp:"):
                gather = functools.partial(super().all_gather, dim=0)
                device = self.device if torch.cuda.device_count() else torch.device("cpu")
                link_trial.try_collectives(super().all_reduce, gather, self.device_group, device)

    def all_gather(self, input_: torch.Tensor, dim: int = -1) -> Any:
        channel = self.ranks == get_tp_group().ranks and peer_guard.open_channel()
        is_small = input_.nbytes <= _MOST_GATHERED_BYTES and not all_gather.refusal(input_, dim)
        if not (channel and is_small and torch.cuda.is_current_stream_capturing()):
            return super().all_gather(input_, dim)
        joined = all_gather.allocate(input_, dim, channel.ranks)
        all_gather.gather_into(joined, input_, dim, channel)
        return joined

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
