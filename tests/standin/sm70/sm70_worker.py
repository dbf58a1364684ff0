"""For --worker-cls with no GPU: each Triton launch must also compile for sm_70, and fit a V100."""

import functools
import sys
from types import SimpleNamespace

from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from inference_patches.hosts.vllm.platform import cpu_worker, interpreter
from inference_patches.suites.baselines.volta_triton import SHARED_MEMORY

V100 = SimpleNamespace(
    get_current_device=lambda: 0,
    get_current_stream=lambda device: 0,
    get_current_target=lambda: GPUTarget("cuda", 70, 32),
    utils=SimpleNamespace(get_device_properties=lambda _: {"max_shared_mem": SHARED_MEMORY}),
)


@functools.cache
def admit(name, shared):
    assert shared <= SHARED_MEMORY, f"{name} needs {shared} bytes of shared memory"
    print(f"Compiled for sm_70: {name} with {shared} bytes of shared memory", flush=True)


def compile_and_launch(function, *args, grid, warmup, **kwargs):
    if interpreter.interpreted_language.cache_info().currsize:  # the compiler needs its own
        interpreter.interpreted_language().restore()
        interpreter.interpreted_language.cache_clear()
    kernel = interpreter.compiled_launch(function, *args, grid=grid, warmup=True, **kwargs)
    admit(kernel.name, kernel.metadata.shared)
    interpreter.launch(function, *args, grid=grid, warmup=warmup, **kwargs)


class Worker(cpu_worker.ReferenceWorker):
    def init_device(self):
        driver.set_active(V100)
        JITFunction.run = compile_and_launch
        super().init_device()

    def load_model(self, *args, **kwargs):
        """On a CPU, DFlash2 would take torch's operators in the place of its kernels."""
        super().load_model(*args, **kwargs)
        module = sys.modules["vllm.model_executor.models.qwen3_dflash2"]
        convolve, score = module.dflash2_grouped_conv_impl, module.dflash2_score_edges_impl
        module._grouped_conv = lambda *given: convolve(*given[:4], given[5])
        module._score_edges = lambda *given: score(*given[:6])
