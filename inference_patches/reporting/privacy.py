"""Takes out of a report whatever would name the machine, its files or its keys."""

import os
import re
import socket
import sys
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

_SECRET_VARIABLE = re.compile("KEY|TOKEN$|SECRET|PASSWORD")
_SHORTEST_SECRET = 6  # of those that we only guess from a variable's name
_PATH_TAIL = r"""[^\s'"`:,;)]*"""
_PATTERNS = {
    r"\b[a-z][a-z0-9+]*://\S+": "<address>",
    r"\bGPU-[0-9a-f-]{8,}": "<card>",
    r"(?<![\w.+-])\d{1,3}(\.\d{1,3}){3}(?![\w+-]|\.\d)": "<address>",
    rf"(?<![\w/>])(~|\.{{1,2}})?/[\w.]{_PATH_TAIL}": "<path>",
}


class Scrubber:
    def __init__(self, secrets: Iterable[str], folders: Mapping[str, str]) -> None:
        """`folders` are as they were typed, each with the word that stands for it."""
        guessed = (value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name))
        keys = {*secrets, *(value for value in guessed if len(value) >= _SHORTEST_SECRET)} - {""}
        # Known folders go by name, since the pattern for a path stops at a space.
        own = Path.home(), Path.cwd(), sys.prefix, tempfile.gettempdir()
        places = {str(folder): "<path>" for folder in own if str(folder) != "/"}
        for folder, word in folders.items():
            places |= dict.fromkeys((folder, os.path.abspath(folder)), word)
        host = socket.gethostname()
        self._rules = [
            *((re.escape(key), "<key>") for key in sorted(keys, key=len, reverse=True)),
            *(
                (rf"(?<![\w/]){re.escape(folder)}(/{_PATH_TAIL})?(?![\w-])", places[folder])
                for folder in sorted(places, key=len, reverse=True)
            ),
            *_PATTERNS.items(),
            *((rf"\b{re.escape(name)}\b", "<host>") for name in (host, host.partition(".")[0])),
        ]

    def text(self, text: str) -> str:
        for pattern, word in self._rules:
            text = re.sub(pattern, word, text)
        return text

    def prose_of(self, document: Any) -> Any:
        """Only messages and details are free text. A key of "ok" must not spoil a status."""
        if isinstance(document, list):
            return list(map(self.prose_of, document))
        if not isinstance(document, dict):
            return document
        return {
            name: self.text(value) if name in ("message", "detail") else self.prose_of(value)
            for name, value in document.items()
        }
