"""The functions of NVIDIA's driver that the bindings call, for one V100 in the CPU's memory."""

import ctypes
import functools
import itertools
import math
import random
import threading
import time
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p
from dataclasses import dataclass
from pathlib import Path

from tests.emulator import build, cubin

LIBRARY = "libemul.so.1"  # as long as libcuda.so.1
DEADLOCK_SECONDS = 120
Int, Pointer = POINTER(c_int), POINTER(c_void_p)


@dataclass
class Kernel:
    name: str
    source: Path
    resources: cubin.Resources
    granted_bytes: int = 0  # of dynamic shared memory


class _Launch(ctypes.Structure):
    _fields_ = (
        *(("kernel", c_void_p), ("argument", c_void_p), ("sizes", c_uint * 6)),
        *((name, c_uint) for name in ("shared_bytes", "resident_blocks", "seed", "extent_count")),
        ("extents", POINTER(c_size_t)),
    )


class _Call(threading.local):
    extents = ()  # where each of its tensors starts and ends
    error = b""


call, turns, launched = _Call(), random.Random(), set()
_functions, _modules, _kernels, _allocations = {}, [], [], {}


def load(source, elf):
    return {name: Kernel(name, source, needs) for name, needs in cubin.read(elf).items()}


def _refusal(kernel, grid, block, shared_bytes):
    sizes = zip((*grid, *block), (*cubin.MAX_GRID, *cubin.MAX_BLOCK), strict=True)
    if not all(0 < size <= limit for size, limit in sizes):
        return f"no GPU takes a grid of {grid} blocks of {block} threads"
    if math.prod(block) > kernel.resources.max_threads:
        return f"{math.prod(block)} threads are over its {kernel.resources.max_threads}"
    own = kernel.resources.shared_bytes
    room = min(kernel.granted_bytes or cubin.SHARED_BYTES_UNASKED - own, cubin.SHARED_BYTES - own)
    return shared_bytes > room and f"{shared_bytes} bytes of shared memory are over its {room}"


def launch(kernel, grid, block, shared_bytes, argument):
    """Returns when the kernel has ended. While it waits for a peer, other threads run."""
    if reason := _refusal(kernel, grid, block, shared_bytes):
        raise RuntimeError(f"{kernel.name}: {reason}")
    launched.add(kernel.name)
    extents = [*call.extents, *(extent for extent, _ in list(_allocations.values()))]
    fields = _Launch(
        ctypes.cast(build.kernels(kernel.source)[f"run_{kernel.name}"], c_void_p),
        argument,
        (*grid, *block),
        shared_bytes,
        cubin.SMS * kernel.resources.blocks_of_an_sm(math.prod(block), shared_bytes),
        turns.getrandbits(32),
        len(extents),
        (c_size_t * (2 * len(extents)))(*itertools.chain(*extents)),
    )
    scheduler, deadline = build.scheduler(), time.monotonic() + DEADLOCK_SECONDS
    scheduler.open_grid.restype, scheduler.advance_grid.restype = c_void_p, c_char_p
    running = c_void_p(scheduler.open_grid(ctypes.byref(fields)))
    while (state := scheduler.advance_grid(running)) == b"waiting" and time.monotonic() < deadline:
        time.sleep(1e-4)
    scheduler.close_grid(running)
    if state != b"done":
        raise RuntimeError(f"{kernel.name}: {state.decode().replace('waiting', 'it never ends')}")


def _exported(name, *types):
    def export(function):
        def with_status(*arguments):
            try:
                function(*arguments)
            except BaseException as error:  # ctypes would print it and go on
                call.error = (str(error) or repr(error)).encode()
                return 1
            return 0

        _functions[name] = ctypes.CFUNCTYPE(c_int, *types)(with_status)

    return export


def _answering(name, result, *types):
    """For a function that writes its result to its first argument."""

    def export(function):
        @_exported(name, result, *types)
        def _(answer, *arguments):
            answer[0] = function(*arguments)

    return export


def _handle(table, entry):
    table.append(entry)
    return len(table)


for _name in ("cuInit", "cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2"):
    _exported(_name)(lambda: None)
_answering("cuDeviceGet", Int)(lambda: 0)
_answering("cuDevicePrimaryCtxRetain", Pointer)(lambda: 1)
_answering("cuDeviceGetAttribute", Int, c_int)({16: cubin.SMS, 75: 7, 76: 0}.__getitem__)
_answering("cuMemHostGetDevicePointer_v2", Pointer, c_void_p)(lambda address: address)
_exported("cuMemFree_v2", c_void_p)(_allocations.pop)
_exported("cuMemHostUnregister", c_void_p)(_allocations.pop)


@_exported("cuGetErrorString", c_int, POINTER(c_char_p))
def _(_, text):
    text[0] = call.error


@_answering("cuMemAlloc_v2", Pointer, c_size_t)
def _(size):
    memory = ctypes.create_string_buffer(b"\xff" * (size + 256))
    start = ctypes.addressof(memory) + -ctypes.addressof(memory) % 256
    _allocations[start] = (start, start + size), memory
    return start


@_exported("cuMemHostRegister_v2", c_void_p, c_size_t)
def _(start, size):
    _allocations[start] = (start, start + size), None


@_answering("cuModuleLoad", Pointer, c_char_p)
def _(file):
    file = Path(file.decode())
    sources = build.ROOT.glob(f"csrc/*/{file.name.removesuffix('.sm_70.cubin')}.cuh")
    (source,) = (source for source in sources if source.parent.name != "common")
    return _handle(_modules, load(source, file.read_bytes()))


@_answering("cuModuleGetFunction", Pointer, c_void_p, c_char_p)
def _(module, name):
    return _handle(_kernels, _modules[module - 1][name.decode()])


@_answering("cuFuncGetAttribute", Int, c_int, c_void_p)
def _(attribute, kernel):
    return {0: _kernels[kernel - 1].resources.max_threads, 5: 70}[attribute]


@_exported("cuFuncSetAttribute", c_void_p, c_int, c_int)
def _(kernel, attribute, value):
    setattr(_kernels[kernel - 1], {8: "granted_bytes"}[attribute], value)


@_answering("cuOccupancyMaxActiveBlocksPerMultiprocessor", Int, c_void_p, c_int, c_size_t)
def _(kernel, threads, shared_bytes):
    return _kernels[kernel - 1].resources.blocks_of_an_sm(threads, shared_bytes)


@_exported("cuLaunchKernel", c_void_p, *[c_uint] * 7, c_void_p, Pointer)
def _(kernel, *arguments):
    *sizes, shared_bytes, _, parameters = arguments
    launch(_kernels[kernel - 1], sizes[:3], sizes[3:], shared_bytes, parameters[0])


@functools.cache
def install():
    """From now on, dlopen finds these functions under LIBRARY."""
    stub = 'void* to_{0}; extern "C" [[gnu::naked]] void {0}() {{ asm("jmp *to_{0}(%rip)"); }}\n'
    flags = "-fvisibility=default", f"-Wl,-Bsymbolic,-soname,{LIBRARY}"
    stubs = ctypes.CDLL(build.library("driver", "".join(map(stub.format, _functions)), *flags))
    for name, function in _functions.items():
        c_void_p.in_dll(stubs, f"to_{name}").value = ctypes.cast(function, c_void_p).value
