"""The cases of `verify` and `bench`.

A suite is a module or package here with `verify(device)`, `bench(device)` or both.
"""

import importlib
import pkgutil
from collections.abc import Callable
from typing import Any

from inference_patches.errors import SetupError


def find(command: str, suite: str | None) -> dict[str, Callable[..., Any]]:
    """The named suite's function for the command, or every suite's, by suite name."""
    names = [found.name for found in pkgutil.iter_modules(__path__)]
    # A trainer's environment may lack what the other suites import.
    if suite in names and hasattr(
        module := importlib.import_module(f"{__name__}.{suite}"), command
    ):
        return {str(suite): getattr(module, command)}
    modules = {name: importlib.import_module(f"{__name__}.{name}") for name in names}
    offered = {name: getattr(m, command) for name, m in modules.items() if hasattr(m, command)}
    if suite is None:
        return offered
    raise SetupError(f"{command} has no suite {suite!r}. Choose from: {', '.join(offered)}.")
