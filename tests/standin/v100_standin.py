"""A test-only vLLM plugin: with this folder on PYTHONPATH, one newer GPU passes for V100s.

vLLM, torch and Triton then choose what they would on Volta. It shows code paths, never speed.
With STANDIN_AMPERE=1, for a vLLM that has no Volta code, vLLM alone sees capability 8.0 instead.
With STANDIN_OWN_BUILD=1, our kernels keep the card's own tensor-core instruction and grids.
With STANDIN_PAIRS=1, four ranks are two NVLink pairs that reach each other through host memory.
"""

import functools
import os
import threading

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


def _insist_that_each_thread_chooses_its_card():
    """With several cards, one that did not would open a context on the first."""
    chooser = threading.local()

    def choosing(choose):
        def run(device):
            chooser.has_chosen = True
            return choose(device)

        return run

    def waiting(wait):
        def run(*args, **kwargs):
            assert vars(chooser), f"{threading.current_thread().name} has chosen no card"
            return wait(*args, **kwargs)

        return run

    torch.cuda.set_device = choosing(torch.cuda.set_device)
    torch.accelerator.set_device_index = choosing(torch.accelerator.set_device_index)
    for owner in (torch.cuda, torch.accelerator, torch.cuda.Event, torch.cuda.Stream):
        owner.synchronize = waiting(owner.synchronize)
    torch.cuda.Event.query = waiting(torch.cuda.Event.query)


def _share_the_first_gpu(platform):
    """NCCL refuses two ranks on a card, so gloo stands in. It cannot be captured in a graph."""
    from unittest import mock

    from vllm.v1.worker.gpu_worker import Worker

    os.environ["VLLM_DISABLE_PYNCCL"] = "1"
    platform.dist_backend = "gloo"
    init_device = Worker.init_device

    def init_first_device(worker):
        assert not torch._C._cuda_hasPrimaryContext(0), "a rank used a card before it had its own"
        _insist_that_each_thread_chooses_its_card()
        worker.local_rank = 0
        ranks = worker.parallel_config.world_size
        with mock.patch.object(torch.accelerator, "device_count", return_value=ranks):
            init_device(worker)

    Worker.init_device = init_first_device


def _keep_vllms_all_reduce(platform):
    """Without our Volta code, only that one can sum inside a graph. It works within a card."""
    from vllm.distributed.device_communicators import custom_all_reduce

    os.environ.update(VLLM_ALLREDUCE_USE_SYMM_MEM="0", VLLM_ALLREDUCE_USE_FLASHINFER="0")
    custom_all_reduce.CustomAllreduce._init_mnnvl_buffer = lambda *args: None
    custom_all_reduce._can_p2p = lambda *args: True
    platform.is_fully_connected = _constant(True)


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
        _keep_vllms_all_reduce(platform)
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
