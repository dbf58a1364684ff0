"""Finds SGLang's fused query norm and RoPE, which has moved between releases."""

import importlib
import importlib.util
import inspect
from collections.abc import Callable

from inference_patches.errors import SetupError

NAME = "fused_q_norm_rope"
SUPPORTED = "0.5.16 to 1.0.1"
_PARAMETERS = ["q_input", "q_output", "eps", "freqs_cis", "positions"]
# The package from which the models import it: since 0.5.17, and before.
_PACKAGES = ("sglang.kernels.ops.attention.dsv4", "sglang.jit_kernel.dsv4")


def installed() -> bool:
    return importlib.util.find_spec("sglang") is not None


def current() -> Callable[..., None]:
    """The function that SGLang's models get now, with any hooks round it."""
    for package in _PACKAGES:
        try:
            function: Callable[..., None] | None = getattr(
                importlib.import_module(package), NAME, None
            )
        except ModuleNotFoundError as error:
            if not package.startswith(str(error.name)):
                raise
            continue
        if function and list(inspect.signature(function).parameters) == _PARAMETERS:
            return function
    raise SetupError(
        f"This SGLang has no {NAME}({', '.join(_PARAMETERS)}) where releases {SUPPORTED} do. "
        "Install one of those."
    )


def stock() -> Callable[..., None]:
    function: Callable[..., None] = inspect.unwrap(current())
    return function
