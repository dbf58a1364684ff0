"""A test-only vLLM plugin: with this folder on PYTHONPATH, one newer GPU passes for V100s.

vLLM, torch and Triton then choose what they would on Volta. It shows code paths, never speed.
With STANDIN_AMPERE=1, for a vLLM that has no Volta code, vLLM alone sees capability 8.0 instead.
With STANDIN_OWN_BUILD=1, our kernels keep the card's own tensor-core instruction and grids.
With STANDIN_PAIRS=1, four ranks are two NVLink pairs that reach each other through host memory.
"""

import functools
import os

import torch

from inference_patches.runtime import devices
from inference_patches.runtime.ranks import topology
from inference_patches.suites.baselines.volta_triton import generate_for_volta

SMS = 80


def _constant(value):
    return staticmethod(lambda *args, **kwargs: value)


def _report_capability(platform, major):
    from vllm.platforms.interface import DeviceCapability

    platform.get_device_capability = _constant(DeviceCapability(major, 0))


def _disguise_for_vllm_and_torch(platform):
    _report_capability(platform, 7)
    platform.get_device_total_memory = _constant(32 * 2**30)
    properties = torch._C._CudaDeviceProperties
    properties.name = f"{torch.cuda.get_device_name()} as V100".replace("NVIDIA ", "")
    properties.major, properties.minor, properties.multi_processor_count = 7, 0, SMS


def _gather_inside_graphs():
    """A draft's graph gathers its logits. Unlike NCCL, gloo cannot be captured, so we sum."""
    from vllm.distributed.parallel_state import GroupCoordinator

    from inference_patches.hosts.vllm.platform import peer_guard
    from inference_patches.ops import all_reduce

    gather, width = GroupCoordinator._all_gather_out_place, 4096

    def by_a_sum(group, share, dim):
        if not torch.cuda.is_current_stream_capturing():
            return gather(group, share, dim)
        own = share.contiguous().flatten().view(torch.uint8)  # FP16 has each byte exactly
        rows = share.new_zeros((group.world_size, len(own) + -len(own) % width), dtype=torch.half)
        rows[group.rank_in_group, : len(own)] = own
        total = torch.empty_like(rows)
        all_reduce.reduce_into(
            total.view(-1, width), rows.view(-1, width), peer_guard.open_channel()
        )
        shares = total[:, : len(own)].byte().contiguous().view(share.dtype)
        return torch.cat(shares.view(-1, *share.shape).unbind(), dim)

    GroupCoordinator._all_gather_out_place = by_a_sum


def _share_the_first_gpu(platform):
    """NCCL refuses two ranks on a card, so gloo stands in. vLLM's IPC all-reduce stays."""
    from unittest import mock

    from vllm.distributed.device_communicators import custom_all_reduce
    from vllm.v1.worker.gpu_worker import Worker

    os.environ["VLLM_DISABLE_PYNCCL"] = "1"
    os.environ.update(VLLM_ALLREDUCE_USE_SYMM_MEM="0", VLLM_ALLREDUCE_USE_FLASHINFER="0")
    custom_all_reduce.CustomAllreduce._init_mnnvl_buffer = lambda *args: None  # vLLM 0.35's
    platform.dist_backend = "gloo"
    platform.is_fully_connected = _constant(True)
    custom_all_reduce._can_p2p = lambda *args, **kwargs: True
    _gather_inside_graphs()
    init_device = Worker.init_device

    def init_first_device(worker):
        worker.local_rank = 0
        ranks = worker.parallel_config.world_size
        with mock.patch.object(torch.accelerator, "device_count", return_value=ranks):
            init_device(worker)

    Worker.init_device = init_first_device


def report_a_small_card():
    """The test itself fills the rest of the card."""
    if total := int(os.environ.get("STANDIN_MEMORY", "0")):
        real = torch.cuda.mem_get_info
        torch.cuda.mem_get_info = lambda device=None: (min(total, real(device)[0]), total)
        torch.accelerator.get_memory_info = torch.cuda.mem_get_info  # which vLLM 0.35 asks


def _log_peak_memory():
    from vllm.v1.worker.gpu_worker import Worker

    def logging_peak(name):
        step = getattr(Worker, name)

        def run(*args, **kwargs):
            result = step(*args, **kwargs)
            print(f"Peak reserved after {name}: {torch.cuda.max_memory_reserved()} bytes")
            return result

        setattr(Worker, name, run)

    logging_peak("load_model")
    logging_peak("determine_available_memory")


@functools.cache
def register():
    from vllm.platforms import current_platform

    if not torch.cuda.device_count():  # as in the process that reads the arguments
        return
    platform = type(current_platform)
    major, minor = torch.cuda.get_device_capability()
    if os.environ.get("STANDIN_AMPERE"):
        _report_capability(platform, 8)
    elif (major, minor) != (7, 0):
        generate_for_volta()
        devices.imitate_v100("STANDIN_OWN_BUILD" not in os.environ)
        _disguise_for_vllm_and_torch(platform)
    if "STANDIN_PAIRS" in os.environ:
        topology.wiring = lambda cards: topology.Wiring.in_pairs(len(cards), topology.Link.HOST)
    if "STANDIN_MEMORY" in os.environ:
        report_a_small_card()
        _log_peak_memory()
    if torch.cuda.device_count() < int(os.environ.get("STANDIN_RANKS", "1")):
        _share_the_first_gpu(platform)
