"""The Volta platform with no card: vLLM's GPU worker takes a V100's code paths, on the CPU.

Our operators run their references, vLLM's Triton kernels are interpreted, and there are no graphs.
"""

import os
from typing import Any

import psutil
from vllm.platforms.interface import DeviceCapability

from inference_patches.hosts.vllm import patching
from inference_patches.hosts.vllm.platform import interpreter
from inference_patches.hosts.vllm.platform.volta import VoltaPlatform
from inference_patches.runtime.devices import VOLTA

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # with which vLLM keeps Triton, though it has no driver
os.environ["VLLM_TRITON_FORCE_FIRST_CONFIG"] = os.environ["VLLM_DISABLE_PYNCCL"] = "1"
interpreter.install()


def sleep_between_steps() -> None:
    """vLLM's processes would spin for a second, on the cores that compute. Until it asks."""
    from vllm.distributed.device_communicators.shm_broadcast import SpinCondition

    @patching.wrap(SpinCondition, "__init__")
    def sleeping(initialize: Any, *args: Any, **kwargs: Any) -> None:
        initialize(*args, **kwargs | {"busy_loop_s": 0})


class ReferencePlatform(VoltaPlatform):
    device_type, dispatch_key, dist_backend = "cpu", "CPU", "gloo"
    cards = 64  # as many as are asked for

    @classmethod
    def get_device_capability(cls, device_id: int = 0) -> Any:
        return DeviceCapability(*VOLTA)

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return "CPU"

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return int(psutil.virtual_memory().total)

    @classmethod
    def num_compute_units(cls, device_id: int = 0) -> int:
        return 1

    @classmethod
    def device_count(cls) -> int:
        return cls.cards

    @classmethod
    def set_device(cls, device: Any) -> None:
        """There is none to choose."""

    @classmethod
    def current_device(cls) -> str:
        return "cpu"

    @classmethod
    def get_current_memory_usage(cls, device: Any = None) -> int:
        return int(psutil.Process().memory_info().rss)

    @classmethod
    def get_punica_wrapper(cls) -> str:
        return "vllm.lora.punica_wrapper.punica_cpu.PunicaWrapperCPU"

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: Any) -> None:
        from vllm.config import CUDAGraphMode

        vllm_config.compilation_config.cudagraph_mode = CUDAGraphMode.NONE
        vllm_config.cache_config.kv_offloading_size = None  # the cache is in host memory already
        super().apply_config_platform_defaults(vllm_config)
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = f"{__name__}_worker.ReferenceWorker"
