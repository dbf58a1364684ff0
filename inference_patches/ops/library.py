"""Registers operators under torch.ops.inference_patches.

A compiled graph sees each as one opaque call, so branches on the token count stay live inside.
"""

from collections.abc import Callable
from typing import Any

import torch

_LIBRARY = torch.library.Library("inference_patches", "DEF")


def weight_schema(prefix: str = "") -> str:
    """A PackedWeight's fields as arguments, in order."""
    fields = "str {0}format, int {0}columns, Tensor {0}codes, Tensor? {0}group_scales, "
    return (fields + "Tensor {0}row_scales").format(prefix)


def allocate_like_first(x: torch.Tensor, *_: Any) -> torch.Tensor:
    """The fake of an operator whose result is contiguous, and shaped like its first argument."""
    return x.new_empty(x.shape)


def register(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Callable[..., Any]:
    # Not torch.library.custom_op, which costs five times as much per eager call.
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{_LIBRARY.ns}::{name}", fake, lib=_LIBRARY)
    op: Callable[..., Any] = getattr(getattr(torch.ops, _LIBRARY.ns), name).default
    return op


def define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Callable[..., Any]:
    """For inference alone: while nothing traces it, it skips the dispatcher, and so autograd."""
    op = register(schema, run, fake)

    def call(*arguments: Any) -> Any:
        is_traced = torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack()
        return op(*arguments) if is_traced else run(*arguments)

    return call
