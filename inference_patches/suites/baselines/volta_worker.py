"""For --worker-cls: a benchmark's server whose Triton kernels are a V100's, on any card."""

from vllm.v1.worker.gpu_worker import Worker

from inference_patches.suites.baselines import volta_triton


class VoltaTritonWorker(Worker):
    def init_device(self) -> None:
        super().init_device()
        volta_triton.generate_for_volta()
