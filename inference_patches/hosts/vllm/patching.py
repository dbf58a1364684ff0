"""The one way in which we change vLLM's own code: checked, once, and on record."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from inference_patches.errors import SetupError

applied: list[tuple[str, str]] = []  # each target, and the module of ours that changed it


def _is_new(owner: Any, name: str, author: str) -> bool:
    place = owner.__name__ if inspect.ismodule(owner) else f"{owner.__module__}.{owner.__name__}"
    if not hasattr(owner, name):  # setting it would do nothing, without a word
        raise SetupError(
            f"This vLLM has no {place}.{name}, which inference-patches changes. Install the "
            "release that this package's `vllm` extra names."
        )
    if (entry := (f"{place}.{name}", author)) in applied:
        return False
    applied.append(entry)
    return True


def replace(owner: Any, name: str, value: Any, author: str) -> None:
    """`owner` is a module or a class, and `author` the caller's `__name__`."""
    if _is_new(owner, name, author):
        setattr(owner, name, value)


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any, author: str) -> Iterator[None]:
    """Only within the `with` block."""
    _is_new(owner, name, author)
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def wrap(owner: Any, name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorates a function that is called instead, with the original as its first argument."""

    def install(ours: Callable[..., Any]) -> Callable[..., Any]:
        if _is_new(owner, name, ours.__module__):
            stored = inspect.getattr_static(owner, name)
            is_marked = isinstance(stored, staticmethod | classmethod)
            original = stored.__func__ if is_marked else stored

            @functools.wraps(original, updated=())
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                return ours(original, *args, **kwargs)

            setattr(owner, name, type(stored)(wrapper) if is_marked else wrapper)
        return ours

    return install
