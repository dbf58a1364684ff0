"""Our Volta platform, with nothing behind torch's CUDA calls."""

import os
from types import SimpleNamespace

import cardless_triton
import torch

MEMORY = 32 << 30


class Inert:
    """A stream or an event."""

    def __init__(self, *args, **kwargs):
        self.device = torch.device("cpu")

    def __getattr__(self, name):
        return lambda *args, **kwargs: True

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        pass


def answer(owner, **answers):
    for name, value in answers.items():
        setattr(owner, name, lambda *args, value=value, **kwargs: value)


CARD = SimpleNamespace(
    name="V100",
    major=7,
    minor=0,
    total_memory=MEMORY,
    multi_processor_count=80,
    is_integrated=False,
)
torch.Event = torch.Stream = torch.cuda.Event = torch.cuda.Stream = Inert
answer(torch.cuda, get_device_capability=(7, 0), get_device_properties=CARD, current_device=0)
answer(torch.cuda, set_device=None)
answer(
    torch.cuda,
    is_current_stream_capturing=False,
    stream=Inert(),
    device=Inert(),
    max_memory_allocated=0,
)
for module in (torch.cuda, torch.accelerator):
    answer(module, current_stream=Inert(), set_stream=None, synchronize=None, empty_cache=None)
    answer(
        module, reset_peak_memory_stats=None, memory_stats={}, memory_reserved=0, memory_allocated=0
    )
answer(
    torch.accelerator,
    get_memory_info=(MEMORY, MEMORY),
    current_device_index=0,
    device_index=Inert(),
)
answer(torch.Tensor, record_stream=None, is_pinned=True)
torch.Tensor.pin_memory = lambda tensor: tensor


def never_pinned(make):
    return lambda *args, pin_memory=False, **kwargs: make(*args, **kwargs)


for name in ("empty", "zeros", "ones", "full", "tensor", "arange", "empty_like", "zeros_like"):
    setattr(torch, name, never_pinned(getattr(torch, name)))
cardless_triton.install()

from inference_patches.hosts.vllm.platform.volta import VoltaPlatform  # noqa: E402


class CardlessPlatform(VoltaPlatform):
    device_type, dispatch_key, dist_backend = "cpu", "CPU", "gloo"

    @classmethod
    def device_count(cls):
        return int(os.environ.get("CARDLESS_CARDS", 4))

    @classmethod
    def current_device(cls):
        return "cpu"

    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.parallel_config.worker_cls = "cardless_worker.CardlessWorker"
        super().check_and_update_config(vllm_config)
