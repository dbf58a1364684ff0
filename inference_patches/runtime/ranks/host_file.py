"""Memory that the ranks of one machine share. It has no name to leave behind after a crash."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from typing import NamedTuple


class HostFile(NamedTuple):
    path: str
    name: str

    @contextlib.contextmanager
    def opened(self) -> Iterator[int]:
        # In another container the path may lead to a stranger's file.
        if self.name not in os.readlink(self.path):
            raise OSError("the ranks do not see each other's processes")
        with open(self.path, "r+b") as file:
            yield file.fileno()


@contextlib.contextmanager
def created(size: int) -> Iterator[HostFile]:
    """Of zeros. A mapping of it outlives the block."""
    name = f"inference-patches-{uuid.uuid4().hex}"
    with open(os.memfd_create(name), "r+b") as file:
        file.truncate(size)
        yield HostFile(f"/proc/{os.getpid()}/fd/{file.fileno()}", name)
