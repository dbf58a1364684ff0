"""Renders Markdown in a child process.

A parser or a lexer can take seconds over odd text. In the API server it would hold the GIL, and so
stall every client's stream.
"""

import asyncio
import contextlib
import json
import sys
from asyncio.subprocess import PIPE, Process

LONGEST_TEXT = 1_000_000  # characters
_LONGEST_REPLY = 1 << 26
_START_SECONDS = 120  # from a cold disk, on a busy machine


class RenderingError(Exception):
    """The page then shows the text as it is."""


class Renderer:
    """The child starts with the first text, and ends when its input closes with this process."""

    def __init__(self, seconds: float = 10) -> None:
        self.seconds, self._turn = seconds, asyncio.Lock()
        self._child: Process | None = None

    async def _exchange(self, text: str, is_whole: bool, seconds: float) -> bytes:
        assert self._child and self._child.stdin and self._child.stdout
        self._child.stdin.write(json.dumps([text, is_whole]).encode() + b"\n")
        return await asyncio.wait_for(self._child.stdout.readuntil(), seconds)

    async def _start(self) -> None:
        command = sys.executable, "-P", "-m", f"{__package__}.markdown"
        self._child = await asyncio.create_subprocess_exec(
            *command, stdin=PIPE, stdout=PIPE, limit=_LONGEST_REPLY
        )
        await self._exchange("", True, _START_SECONDS)

    async def close(self) -> None:
        child, self._child = self._child, None
        if child:
            with contextlib.suppress(ProcessLookupError):
                child.kill()
            await child.communicate()

    async def render(self, text: str, is_whole: bool) -> bytes:
        """The JSON of `markdown.render`."""
        async with self._turn:
            try:
                if not self._child or self._child.returncode is not None:
                    await self._start()
                return await self._exchange(text, is_whole, self.seconds)
            except BaseException as error:  # or the next text would get this one's reply
                await self.close()
                if isinstance(error, Exception):
                    raise RenderingError("This text could not be rendered.") from error
                raise
