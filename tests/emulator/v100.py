"""Has the package take the CPU for a V100, so that its tensors go to the emulated kernels."""

import contextlib
import ctypes
import functools
import importlib.util
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from torch.utils.dlpack import to_dlpack

from inference_patches.ops.attention import prefill
from inference_patches.runtime import devices, native
from tests.emulator import cubin, driver

_DLPACK_CUDA, _DLPACK_DEVICE_OFFSET = 2, 8
_capsule_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_launch = devices.launch


@functools.cache
def _bindings():
    """A copy of the installed module that opens our driver, with every kernel loaded.

    So torch and vLLM never meet that driver, and a real GPU works in the same process.
    """
    installed = native.bindings().__file__
    code = Path(installed).read_bytes().replace(b"libcuda.so.1", driver.LIBRARY.encode())
    code = code.replace(b"__pybind11_internals", b"__emulated_internals")  # its registry of classes
    driver.install()
    with tempfile.NamedTemporaryFile(suffix=".so", buffering=0) as file:
        file.write(code)
        spec = importlib.util.spec_from_file_location("emulated.bindings", file.name)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    module.__file__ = installed
    for report in Path(installed).parent.glob("kernels/*.json"):
        names = [kernel.name for kernel in native.kernels(report.stem)]
        module.load_kernels(0, bytes(native.build(report.stem, devices.VOLTA)), names)
    return module


def extent(tensor):
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize


def _capsule(tensor):
    driver.call.extents.append(extent(tensor))
    capsule = to_dlpack(tensor)
    device_type = _capsule_address(capsule, b"dltensor") + _DLPACK_DEVICE_OFFSET
    ctypes.c_int.from_address(device_type).value = _DLPACK_CUDA
    return capsule


def _launch_within_its_tensors(*arguments):
    driver.call.extents = []
    _launch(*arguments)


def _is_cuda(_):
    """Torch and the oracles' libraries still get the truth."""
    return sys._getframe(1).f_globals["__name__"].startswith(("inference_patches.", "tests."))


def _cublas_product(out, left, right, adds):
    out.baddbmm_(left.float(), right.float(), beta=int(adds))


@contextlib.contextmanager
def emulating(seed):
    bindings = _bindings()
    driver.turns.seed(seed)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(native, "bindings", lambda: bindings)
        patch.setattr(devices, "to_dlpack", _capsule)
        patch.setattr(devices, "launch", _launch_within_its_tensors)
        patch.setattr(devices, "is_volta_or_newer", lambda device: True)
        patch.setattr(devices, "sm_count", lambda device: cubin.SMS)
        patch.setattr(prefill, "_product_into", _cublas_product)
        patch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 0)
        patch.setattr(torch.Tensor, "is_cuda", property(_is_cuda))
        patch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
        yield
