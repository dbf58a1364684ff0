"""Reads a request's JSON before vLLM's schemas have checked it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from vllm.exceptions import VLLMValidationError

_KINDS: dict[type, str] = {dict: "an object", list: "a list", str: "a string"}


class Malformed(VLLMValidationError):
    def __init__(self, path: str, fault: str) -> None:
        super().__init__(f"{path}: {fault}", parameter=path)

    def __str__(self) -> str:
        return str(self.args[0])


class Node(NamedTuple):
    """An object in the request, with the path by which an error names it."""

    value: dict[str, Any]
    path: str = ""

    def place(self, name: str) -> str:
        return f"{self.path}.{name}" if self.path else name

    def get(self, name: str, *kinds: type) -> Any:
        if (value := self.value.get(name)) is None or isinstance(value, kinds):
            return value
        raise Malformed(
            self.place(name), f"it must be {' or '.join(map(_KINDS.__getitem__, kinds))}."
        )

    def require(self, name: str, *kinds: type) -> Any:
        if (value := self.get(name, *kinds)) is None:
            raise Malformed(self.place(name), "it is required.")
        return value

    def child(self, name: str) -> "Node":
        return Node(self.require(name, dict), self.place(name))

    def children(self, name: str, text_type: str | None = None) -> Iterator["Node"]:
        """With a `text_type`, a bare string stands for a part of that type."""
        for at, item in enumerate(self.get(name, list) or ()):
            path = f"{self.place(name)}[{at}]"
            if text_type and isinstance(item, str):
                item = {"type": text_type, "text": item}
            if not isinstance(item, dict):
                raise Malformed(path, "it must be an object.")
            yield Node(item, path)

    def has_list(self, name: str) -> bool:
        """Content is a string or a list in every API."""
        return isinstance(self.get(name, str, list), list)
