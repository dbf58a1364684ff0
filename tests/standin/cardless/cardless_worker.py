import sys

import torch
from vllm.model_executor.warmup import kernel_warmup
from vllm.utils.mem_utils import MemorySnapshot
from vllm.v1.worker import gpu_worker

from inference_patches.hosts.vllm.platform import machine, unpacked


def use_dflash2s_kernels():
    """On a CPU it would take torch's operators in their place."""
    if module := sys.modules.get("vllm.model_executor.models.qwen3_dflash2"):
        convolve, score = module.dflash2_grouped_conv_impl, module.dflash2_score_edges_impl
        module._grouped_conv = lambda *given: convolve(*given[:4], given[5])
        module._score_edges = lambda *given: score(*given[:6])


class CardlessWorker(gpu_worker.Worker):
    def load_model(self, *args, **kwargs):
        super().load_model(*args, **kwargs)
        unpacked.keep()
        use_dflash2s_kernels()

    def init_device(self):
        self.device, self.localized_resources = torch.device("cpu"), None
        kernel_warmup.qwen_vl_triton_warmup = lambda *_: None  # interpreted, it takes many minutes
        machine.admit_worker = lambda config: self.device
        torch.ops._C.get_cuda_view_from_cpu_tensor = lambda tensor: tensor
        gpu_worker.init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        self.init_snapshot = MemorySnapshot(device=self.device)
        self.requested_memory = self.init_snapshot.free_memory
        self._init_workspace_and_model_runner()
