"""What vLLM 0.35 imports from torch 2.11 and later. The last torch on PyPI with sm_70 is 2.10."""

import importlib.util
import os
import sys
import types

import torch
from torch._library import opaque_object


def fill_in() -> None:
    """vLLM needs them before it loads any plugin, so its environment calls this at start-up."""
    os.environ["VLLM_USE_LAYERNAME"] = "0"  # layer names stay strings, which needs no opaque type
    if not hasattr(torch.accelerator, "empty_host_cache"):
        vars(torch.accelerator)["empty_host_cache"] = vars(torch._C)["_host_emptyCache"]
    if "torch._opaque_base" not in sys.modules and not importlib.util.find_spec(
        "torch._opaque_base"
    ):
        base = sys.modules["torch._opaque_base"] = types.ModuleType("torch._opaque_base")
        vars(base)["OpaqueBase"] = object
        register = opaque_object.register_opaque_type
        vars(opaque_object)["register_opaque_type"] = lambda kind, hoist=False, **options: (
            None if hoist else register(kind, **options)
        )
