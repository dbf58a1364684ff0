"""Registers operators under torch.ops.inference_patches.

A compiled graph sees each as one opaque call, so branches on the token count stay live inside.
"""

import re
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import torch

from inference_patches.formats.packed import PackedWeight

_LIBRARY = torch.library.Library("inference_patches", "DEF")
_WEIGHT_FIELD_TYPES = {
    "format": "str",
    "columns": "int",
    "codes": "Tensor",
    "group_scales": "Tensor?",
    "row_scales": "Tensor",
    "group_size": "int",
    "zeros": "Tensor?",
    "order": "Tensor?",
}
_takes_weight: dict[str, list[bool]] = {}  # of each parameter, by the operator's name


def _weight_fields(parameter: re.Match[str]) -> str:
    fields = PackedWeight._fields
    return ", ".join(f"{_WEIGHT_FIELD_TYPES[field]} {parameter[1]}_{field}" for field in fields)


def _flattened(arguments: Sequence[Any]) -> list[Any]:
    flat: list[Any] = []
    for argument in arguments:
        flat.extend(argument if isinstance(argument, PackedWeight) else [argument])
    return flat


def arguments_of(name: str, flat: Sequence[Any]) -> list[Any]:
    """From what the dispatcher hands an operator, with each packed weight whole again."""
    values, fields = iter(flat), len(PackedWeight._fields)
    return [  # defaults at the end may be missing
        PackedWeight(first, *islice(values, fields - 1)) if is_weight else first
        for is_weight, first in zip(_takes_weight[name], values, strict=False)
    ]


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
    """For inference alone: while nothing traces it, it skips the dispatcher, and so autograd.

    The schema may have parameters of the type PackedWeight, which torch sees field by field.
    """
    name, _, parameters = schema.partition(" -> ")[0].partition("(")
    _takes_weight[name] = ["PackedWeight" in parameter for parameter in parameters.split(",")]
    op = register(
        re.sub(r"PackedWeight (\w+)", _weight_fields, schema),
        lambda *flat: run(*arguments_of(name, flat)),
        lambda *flat: fake(*arguments_of(name, flat)),
    )

    def call(*arguments: Any) -> Any:
        is_traced = torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack()
        return op(*_flattened(arguments)) if is_traced else run(*arguments)

    return call
