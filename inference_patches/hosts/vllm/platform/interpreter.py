"""Runs vLLM's Triton kernels on a CPU, in Triton's own interpreter."""

import dataclasses
import functools
from types import SimpleNamespace
from typing import Any

import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from inference_patches.hosts.vllm import patching
from inference_patches.hosts.vllm.platform import numpy_triton

compiled_launch, _patch_language = JITFunction.run, interpreter._patch_lang
_interpreted = functools.cache(interpreter.InterpretedFunction)


@functools.cache
def interpreted_language() -> Any:
    """Once for all: Triton would patch its language around each launch, which takes longer."""

    def count(*bounds: Any, **options: Any) -> Any:  # its own counts in ints, which have no `.to`
        return (tl.full([], at, tl.int32) for at in range(*map(int, bounds)))

    scope = _patch_language(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    scope.set_attr(tl, "range", count)
    return scope


def _typed(argument: Any, parameter: Any) -> Any:
    """As the compiler would take it."""
    if parameter.annotation == "*u8":
        return argument.view(torch.uint8)
    return int(argument) if type(argument) is bool else argument


def _in_one_block(grid: tuple[int, int], arguments: dict[str, Any]) -> tuple[int, int]:
    """Sampling takes a row in blocks of 1,024 logits, which NumPy would go through one by one."""
    rows, blocks = grid
    arguments["BLOCK_SIZE"] *= blocks
    arguments["local_max_ptr"].fill_(-torch.inf)  # so that the other blocks lose
    return rows, 1


def _for_its_tokens_alone(arguments: dict[str, Any]) -> None:
    """It would pad the slots of the largest step, which only a graph reads."""
    tokens = arguments["max_num_tokens"] = len(arguments["pos"])
    arguments["TRITON_BLOCK_SIZE"] = tokens


def launch(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
    named = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
    typed = {p.name: _typed(named[p.name], p) for p in kernel.params if p.name in named}
    if kernel.fn.__name__ == "_gumbel_sample_kernel" and not warmup:
        grid = _in_one_block(grid, typed)
    if kernel.fn.__name__ == "_compute_slot_mappings_kernel" and not warmup:
        _for_its_tokens_alone(typed)
    if not (warmup or numpy_triton.launch(kernel, grid, typed)):
        interpreted_language()
        _interpreted(kernel.fn).run(grid=grid, warmup=False, **typed)


def _call(function: Any, *args: Any, **kwargs: Any) -> Any:
    return _interpreted(function.fn).rewrite()(*args, **kwargs)


def install() -> None:
    """TRITON_INTERPRET=1 would come too late. Until vLLM's CUDA wheel runs on a CPU by itself."""
    patching.replace(JITFunction, "run", launch, __name__)
    patching.replace(JITFunction, "__call__", _call, __name__)
    patching.replace(interpreter, "_patch_lang", lambda _: interpreter._LangPatchScope(), __name__)
    executor = interpreter.GridExecutor  # the tensors are on the CPU already
    patching.replace(executor, "_init_args_hst", lambda _, *given: given, __name__)
    patching.replace(executor, "_restore_args_dev", lambda *_: None, __name__)
    builder = interpreter.interpreter_builder  # its check of every sum takes longer than the sum
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
