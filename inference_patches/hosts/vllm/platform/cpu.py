"""The platform: FP16, eager, and none of the kernels that vLLM's CPU build compiles."""

import os
from typing import Any

import torch
from vllm.platforms.cpu import CpuPlatform

os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")  # binding needs a compiled op
os.environ.setdefault("VLLM_CPU_KVCACHE_SPACE", "1")  # GiB, in place of half the machine's memory


class ReferencePlatform(CpuPlatform):
    supported_dtypes = (torch.float16, torch.float32)

    @classmethod
    def import_kernels(cls) -> None:
        """The CUDA wheel holds none for a CPU."""

    @classmethod
    def get_attn_backend_cls(cls, *args: Any, **kwargs: Any) -> str:
        """Whatever its flag says, since vLLM's own needs a compiled kernel."""
        return "inference_patches.hosts.vllm.layers.attention.VoltaBackend"

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        from vllm.config import CompilationMode

        compilation = vllm_config.compilation_config
        compilation.mode, compilation.custom_ops = CompilationMode.NONE, ["none"]
        if vllm_config.parallel_config.worker_cls == "auto":
            worker = "inference_patches.hosts.vllm.platform.cpu_worker.ReferenceWorker"
            vllm_config.parallel_config.worker_cls = worker
        # The base class would reset the size at which attention and GDN pages are equal, and
        # refuse an FP8 cache.
        cache = vllm_config.cache_config
        chosen, cache.cache_dtype = (cache.block_size, cache.cache_dtype), "auto"
        super().check_and_update_config(vllm_config)
        cache.block_size, cache.cache_dtype = chosen
