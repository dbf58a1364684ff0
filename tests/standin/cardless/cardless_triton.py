"""Compiles each Triton launch for sm_70, holds it to a V100's shared memory, and interprets it."""

import dataclasses
import functools
from types import SimpleNamespace

import torch
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaDriver
from triton.runtime import driver, interpreter
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from inference_patches.suites.baselines.volta_triton import SHARED_MEMORY

interpreted = functools.cache(InterpretedFunction)


@functools.cache
def admit(name, shared):
    assert shared <= SHARED_MEMORY, f"{name} needs {shared} bytes of shared memory"
    print(f"Compiled for sm_70: {name} with {shared} bytes of shared memory", flush=True)


def as_annotated(argument, parameter):
    return argument.view(torch.uint8) if parameter.annotation == "*u8" else argument


def call_inside_a_kernel(function, *args, **kwargs):
    return interpreted(function.fn).rewrite()(*args, **kwargs)


def patch_all(patch, function):
    """The interpreter leaves out the library's own functions, and counts loops in plain ints."""
    scope = patch(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))

    def count(*bounds, **options):
        return (tl.full([], at, tl.int32) for at in range(*map(int, bounds)))

    scope.set_attr(tl, "range", count)
    return scope


def install():
    CudaDriver.is_active = staticmethod(lambda: True)
    driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", 70, 32),
            utils=SimpleNamespace(
                get_device_properties=lambda _: {"max_shared_mem": SHARED_MEMORY}
            ),
        )
    )
    compile_only = JITFunction.run

    def run(function, *args, grid, warmup, **kwargs):
        kernel = compile_only(function, *args, grid=grid, warmup=True, **kwargs)
        admit(kernel.name, kernel.metadata.shared)
        if not warmup:
            args = list(map(as_annotated, args, function.params))
            interpreted(function.fn).run(*args, grid=grid, warmup=False, **kwargs)
        return kernel

    JITFunction.run, JITFunction.__call__ = run, call_inside_a_kernel
    builder = interpreter.interpreter_builder  # its check of every sum takes longer than the sum
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    convert = interpreter._implicit_cvt  # it fails at a bool
    interpreter._implicit_cvt = lambda value: convert(int(value) if type(value) is bool else value)
    interpreter._patch_lang = functools.partial(patch_all, interpreter._patch_lang)
