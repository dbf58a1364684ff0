"""vLLM's GPU worker on the CPU. It measures no memory and warms nothing up.

The patches go once that worker asks its platform for all that it needs of a card.
"""

import contextlib
import gc
from typing import Any

import torch
import vllm.v1.worker.cpu.shm  # noqa: F401 (it gives torch streams and events that do nothing)
from vllm.model_executor.layers.rotary_embedding.common import ApplyRotaryEmb
from vllm.model_executor.models import qwen3_vl
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker import gpu_worker, mamba_utils
from vllm.v1.worker.gpu import buffer_utils
from vllm.v1.worker.worker_base import CompilationTimes

from inference_patches.hosts.vllm import patching
from inference_patches.hosts.vllm.platform import unpacked
from inference_patches.runtime.devices import VOLTA

_CACHE_BYTES = 1 << 30


def _answer(owner: Any, **answers: Any) -> None:
    for name, value in answers.items():
        patching.replace(owner, name, lambda *_, value=value, **__: value, __name__)


def _do_without_a_driver() -> None:
    _answer(torch.cuda, is_current_stream_capturing=False, current_device=0)
    _answer(torch.cuda, get_device_capability=VOLTA)
    _answer(torch.accelerator, current_device_index=0, memory_reserved=0, memory_allocated=0)
    _answer(buffer_utils, is_uva_available=True)
    patching.replace(mamba_utils, "_TEMPORAL_TILES", 1, __name__)  # each is a program of a grid
    # Interpreted, a vision tower's kernels would take minutes for an image.
    patching.replace(ApplyRotaryEmb, "forward_cuda", ApplyRotaryEmb.forward_native, __name__)
    patching.replace(qwen3_vl, "HAS_TRITON", False, __name__)


class ReferenceWorker(gpu_worker.Worker):
    def init_device(self) -> None:
        _do_without_a_driver()
        gc.freeze()  # or vLLM's collections around loading spend seconds on the imports
        # vLLM tells from it which ranks share a machine.
        type(current_platform).cards = self.parallel_config.local_world_size
        unpacked.keep()
        self.device, self.localized_resources = torch.device("cpu"), None
        gpu_worker.init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        set_random_seed(self.model_config.seed)
        self._init_workspace_and_model_runner()

    def _scoped_allocator_max_split(self, max_split_size_mb: int) -> Any:
        return contextlib.nullcontext()

    def determine_available_memory(self) -> int:
        return int(self.cache_config.kv_cache_memory_bytes or _CACHE_BYTES)

    def compile_or_warm_up_model(self) -> Any:
        return CompilationTimes(0.0, 0.0)
