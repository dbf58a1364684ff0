"""As much of Triton's language as bookkeeping, sampling and a draft's input need, in NumPy.

Triton's own interpreter takes 100 µs an operation, and with it 90 ms a step for these kernels.
"""

import functools
import inspect
import itertools
import re
from collections.abc import Callable, Iterator
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

_MODULES = "vllm.v1.worker.", "vllm.kernels.triton.fused_pre_fc_norms"  # whose kernels it runs
_SPARE = np.zeros(2, np.int64)
_SPARE_ADDRESS = _SPARE.ctypes.data  # where loads and stores go if their mask is off
_numpy_type = functools.cache(interpreter._get_np_dtype)
_program = SimpleNamespace(ids=(), grid=())


class Block(np.ndarray):
    """A value. It never changes in place, and its integers divide toward zero."""

    def to(self, dtype: Any) -> Any:
        if isinstance(dtype, tl.pointer_type):
            return _pointer(np.asarray(self, np.int64), _numpy_type(dtype.element_ty))
        return self.astype(_numpy_type(dtype) if isinstance(dtype, tl.dtype) else dtype)

    def __mod__(self, other: Any) -> Any:
        return np.fmod(self, other)

    def __floordiv__(self, other: Any) -> Any:
        plain = np.asarray(self)
        return _block((plain - np.fmod(plain, other := np.asarray(other))) // other)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "and", "or", "xor", "lshift", "rshift"):
    setattr(Block, f"__i{_name}__", getattr(Block, f"__{_name}__"))


class Pointer:
    def __init__(self, memory: np.ndarray, index: Any) -> None:
        self.memory, self.index = memory, index

    def __add__(self, offset: Any) -> "Pointer":
        return Pointer(self.memory, self.index + np.asarray(offset, np.int64))

    def where(self, mask: Any) -> Any:
        spare = _SPARE_ADDRESS // self.memory.itemsize
        return self.index if mask is None else np.where(mask, self.index, spare)

    def __sub__(self, offset: Any) -> "Pointer":
        return self + -offset

    @property
    def dtype(self) -> Any:
        return SimpleNamespace(element_ty=self.memory.dtype)


@functools.cache
def _memory(kind: np.dtype | torch.dtype) -> np.ndarray:
    """The whole address space as an array, which begins below any allocation."""
    dtype = np.dtype(str(kind).removeprefix("torch."))
    layout = {"shape": (1 << 56,), "typestr": dtype.str, "data": (8, False), "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=layout))


def _pointer(address: Any, dtype: Any) -> Pointer:
    memory = _memory(dtype)
    return Pointer(memory, (address - 8) // memory.itemsize)


def _block(value: Any, dtype: Any = None) -> Any:
    return np.asarray(value, dtype).view(Block)


def _value(given: Any, *_: Any) -> Any:
    if type(given) in (Block, Pointer):  # as most are
        return given
    if isinstance(given, torch.Tensor):
        return _pointer(given.data_ptr(), given.dtype)
    if isinstance(given, int | float | np.generic):
        return _block(given, np.float32 if type(given) is float else None)
    return given


def _load(pointer: Pointer, mask: Any = None, other: Any = 0, **hints: Any) -> Any:
    values = pointer.memory[pointer.where(mask)]
    return _block(values if mask is None else np.where(mask, values, other), values.dtype)


def _store(pointer: Pointer, value: Any, mask: Any = None, **hints: Any) -> None:
    pointer.memory[pointer.where(mask)] = value


def _range(*bounds: Any, **hints: Any) -> Iterator[Any]:
    return map(_block, range(*bounds))


def _max(values: Any, axis: int | None = None, return_indices: bool = False) -> Any:
    return (values.max(axis), _block(values.argmax(axis))) if return_indices else values.max(axis)


_LANGUAGE = SimpleNamespace(
    **{name: kind for name, kind in vars(tl).items() if isinstance(kind, tl.dtype)},
    **{name: getattr(np, name) for name in ("exp", "log", "maximum", "minimum", "min", "sum")},
    **dict.fromkeys(("range", "static_range"), _range),
    pointer_type=tl.pointer_type,
    constexpr=tl.constexpr,
    div_rn=np.divide,
    rsqrt=lambda value: 1 / np.sqrt(value),
    load=_load,
    store=_store,
    max=_max,
    program_id=lambda axis: _program.ids[axis],
    num_programs=lambda axis: _block(_program.grid[axis]),
    arange=lambda start, stop: _block(np.arange(start, stop)),
    where=lambda *choice: _block(np.where(*choice)),
    full=lambda shape, value, dtype: _block(np.full(shape, value)).to(dtype),
    zeros=lambda shape, dtype: _block(np.zeros(shape)).to(dtype),
    cast=lambda value, dtype: _value(value).to(dtype),
    cdiv=lambda count, size: (count + size - 1) // size,
    multiple_of=lambda value, _: value,
    debug_barrier=lambda: None,
)


@functools.cache
def _translated(function: Callable[..., Any]) -> Callable[..., Any] | None:
    """None if it, or a function that it calls, needs more of the language."""
    source, scope = inspect.getsource(function), dict(function.__globals__)
    needed = re.findall(r"\btl(\w*\.\w+)", re.sub("#.*", "", source))
    if not all(hasattr(_LANGUAGE, name.removeprefix(".")) for name in needed):
        return None
    for name in function.__code__.co_names:
        if isinstance(named := scope.get(name), tl.constexpr):
            scope[name] = named.value
        elif isinstance(named, JITFunction):
            scope[name] = _translated(named.fn)
            if scope[name] is None:
                return None
    # Triton's rewriting makes a value of whatever is assigned, through `to_tensor`.
    code = interpreter.InterpretedFunction(function).rewrite().__code__
    semantic = SimpleNamespace(to_tensor=_value)
    scope |= {"tl": _LANGUAGE, "range": _range, "interpreter_semantic": semantic}
    return FunctionType(code, scope, argdefs=function.__defaults__)


def launch(kernel: Any, grid: Any, arguments: dict[str, Any]) -> bool:
    """Returns whether it ran."""
    if not (kernel.fn.__module__.startswith(_MODULES) and (run := _translated(kernel.fn))):
        return False
    constants = {parameter.name for parameter in kernel.params if parameter.is_constexpr}
    values = {name: x if name in constants else _value(x) for name, x in arguments.items()}
    _program.grid = (*(grid(arguments) if callable(grid) else grid), 1, 1)[:3]
    with np.errstate(all="ignore"):
        for ids in itertools.product(*map(_range, _program.grid)):
            _program.ids = ids
            run(**values)
    return True
