"""Makes Triton generate on a newer card what it would for a V100: our attention's baseline."""

import os
from pathlib import Path
from typing import Any

import torch

SHARED_MEMORY = 96 * 1024


def generate_for_volta() -> None:
    """For the rest of this process. Give it a TRITON_CACHE_DIR of its own, which a V100 never sees.

    Each kernel must assemble for sm_70 and fit its shared memory. It then runs assembled for this
    card.
    """
    from triton.backends import nvidia
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia.compiler import CUDABackend
    from triton.backends.nvidia.driver import CudaDriver
    from triton.runtime import driver

    real = driver.active.get_current_target().arch
    if real == 70:
        return
    os.environ["TRITON_PTXAS_PATH"] = str(Path(nvidia.__path__[0], "bin", "ptxas"))
    CudaDriver.get_current_target = lambda self: GPUTarget("cuda", 70, 32)
    utilities = driver.active.utils
    limits = utilities.get_device_properties(torch.cuda.current_device())
    utilities.get_device_properties = lambda index: limits | {"max_shared_mem": SHARED_MEMORY}
    make_cubin = CUDABackend.make_cubin

    def make_both(backend: Any, ptx: str, metadata: Any, options: Any, architecture: int) -> Any:
        if architecture == 70:
            assert metadata["shared"] <= SHARED_MEMORY
            make_cubin(backend, ptx, metadata, options, 70)
        return make_cubin(backend, ptx, metadata, options, real)

    CUDABackend.make_cubin = make_both
