"""CUDA graphs for one request's short prefill, which otherwise waits for Python's launches.

Up to some length it takes the kernels of decode, which read a sequence's length on the device.
"""

from typing import Any

from vllm.config import CUDAGraphMode
from vllm.distributed import get_tp_group
from vllm.v1.worker.gpu import cudagraph_utils, model_runner

from inference_patches.hosts.vllm import patching
from inference_patches.hosts.vllm.platform import peer_guard
from inference_patches.ops.attention.prefill import MIN_ROWS
from inference_patches.plan import Plan

_SIZES = (1, 32, 48, 64, 96, 128, 160)  # a prompt's last token has a step of its own


def _sizes(config: Any) -> list[int]:
    model, group = config.model_config, get_tp_group()
    most = min(
        MIN_ROWS["cuda"] // model.get_num_attention_heads(config.parallel_config),
        config.scheduler_config.max_num_batched_tokens,
        model.max_model_len,
    )
    if group.world_size > 1 and group.device_communicator.pynccl_comm.disabled:
        channel = peer_guard.open_channel()  # torch's own collectives cannot be captured
        most = min(most, channel.fast_tokens if channel else 0)
    return [size for size in _SIZES if size <= most]


class GraphManager(cudagraph_utils.ModelCudaGraphManager):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        captured = self._capture_descs.get(CUDAGraphMode.FULL, [])
        self._prefills = [
            cudagraph_utils.BatchExecutionDescriptor(CUDAGraphMode.FULL, size, num_reqs=1)
            for size in (_sizes(self.vllm_config) if captured else ())
        ]
        self.longest_prefill = max((each.num_tokens for each in self._prefills), default=0)
        # Last, since vLLM estimates the memory of all graphs from the first.
        captured += reversed(self._prefills)

    def dispatch(
        self, num_reqs: int, num_tokens: int, uniform_token_count: Any, *args: Any, **kwargs: Any
    ) -> Any:
        chosen = super().dispatch(num_reqs, num_tokens, uniform_token_count, *args, **kwargs)
        has_none = self._graphs_captured and chosen.cg_mode == CUDAGraphMode.NONE
        if has_none and num_reqs == 1 and uniform_token_count in (None, 1):
            return next((each for each in self._prefills if num_tokens <= each.num_tokens), chosen)
        return chosen


def install(plan: Plan) -> None:
    """Until vLLM can capture a prefill for a backend that takes only short ones in a graph."""
    engine = plan.engine
    is_dense = plan.decoder.is_ours and plan.model.text.has_gdn_layers and not plan.has_experts
    is_plain = engine.stages == 1 and not engine.spreads_experts and engine.speculation != "dflash"
    # The invariant mode's fixed splits would need more scratch for one launch than there is.
    if is_dense and is_plain and not engine.flags.batch_invariant:
        patching.replace(model_runner, "ModelCudaGraphManager", GraphManager, __name__)
