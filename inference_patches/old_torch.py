"""What vLLM imports from torch 2.11 and later, until a torch on PyPI has both that and sm_70.

vLLM needs it before it loads any plugin. So inference_patches.pth imports this module whenever
Python starts, and it imports nothing itself until vLLM is about to ask.
"""

import os
import sys


def is_installed() -> bool:
    """vLLM's compiled libraries cannot load on such a torch."""
    import torch

    return bool(torch.__version__ < "2.11")


def fill_in() -> None:
    import types

    import torch
    from torch._library import opaque_object

    os.environ["VLLM_USE_LAYERNAME"] = "0"  # layer names stay strings, which needs no opaque type
    vars(torch.accelerator)["empty_host_cache"] = vars(torch._C)["_host_emptyCache"]
    base = sys.modules["torch._opaque_base"] = types.ModuleType("torch._opaque_base")
    vars(base)["OpaqueBase"] = object
    register = opaque_object.register_opaque_type
    vars(opaque_object)["register_opaque_type"] = lambda kind, hoist=False, **options: (
        None if hoist else register(kind, **options)
    )


class _Watcher:
    """Finds no module. It only sees which are imported."""

    def find_spec(self, name: str, *_: object) -> None:
        if name == "vllm.utils.torch_utils" and "torch._opaque_base" not in sys.modules:
            from inference_patches import vllm_version

            if vllm_version.installed() == vllm_version.VERSION and is_installed():
                fill_in()


sys.meta_path.insert(0, _Watcher())
