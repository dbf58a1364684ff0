"""CUDA as vLLM knows it, with no compiled library of vLLM's, no Inductor, and graphs for decode."""

import os
from typing import Any

import torch
from vllm.platforms.cuda import CudaPlatform

from inference_patches import envs
from inference_patches.plan import refusals
from inference_patches.vllm_version import UTILIZATION

os.environ["VLLM_USE_BREAKABLE_CUDAGRAPH"] = "0"  # our operators do not mark where to break
for feature in ("USE_FLASHINFER_SAMPLER", "ALLREDUCE_USE_FLASHINFER", "ALLREDUCE_USE_SYMM_MEM"):
    os.environ[f"VLLM_{feature}"] = "0"  # none has Volta code


class VoltaPlatform(CudaPlatform):
    supported_dtypes = (torch.float16, torch.float32)

    @classmethod
    def import_kernels(cls) -> None:
        """They need CUDA 13 and Turing."""

    @classmethod
    def get_device_capability(cls, device_id: int = 0) -> Any:
        """Volta's on a newer card too, where vLLM would otherwise reach for its libraries."""
        real = super().get_device_capability(device_id)
        return real and min(real, type(real)(7, 0))

    @classmethod
    def is_arch_support_pdl(cls) -> bool:
        return False

    @classmethod
    def use_custom_allreduce(cls) -> bool:
        return False

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "inference_patches.hosts.vllm.platform.collectives.VoltaCommunicator"

    @classmethod
    def get_default_ir_op_priority(cls, vllm_config: Any) -> Any:
        from vllm.config.kernel import IrOpPriorityConfig

        return IrOpPriorityConfig.with_default(["native"])

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: Any) -> None:
        from vllm.config import CompilationMode, CUDAGraphMode

        compilation = vllm_config.compilation_config
        refusals.check_routes(envs.feature_flags())
        refusals.check_compilation(compilation.mode)
        compilation.mode, compilation.custom_ops = CompilationMode.NONE, ["none"]
        if compilation.cudagraph_mode != CUDAGraphMode.NONE:
            compilation.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY
        vllm_config.kernel_config.enable_cutedsl_warmup = False
        vllm_config.parallel_config.disable_custom_all_reduce = True
        # As the doctor counts. vLLM would fill the card, and leave no room for a long prefill.
        cache = vllm_config.cache_config
        cache.enable_extensible_kv_cache = bool(cache.enable_extensible_kv_cache)
        cache.gpu_memory_utilization = cache.gpu_memory_utilization or UTILIZATION
