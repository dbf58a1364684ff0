"""Tells whether a place in a text lies in Markdown's code, where a tag is only shown."""

import re

_TOKENS = re.compile(
    r"^[ \t]*(?P<item>(?:[-*+>]|\d{1,9}[.)])[ \t]+)?(?P<fence>`{3,}(?![^\n]*`)|~{3,})(?P<info>.*)"
    r"|(?P<ticks>`+)|\n",
    re.MULTILINE,
)


class Markdown:
    """Goes through the text once, from start to end."""

    def __init__(self, text: str) -> None:
        self._text, self._at = text, 0
        self._fence = self._ticks = ""

    def skip_to(self, at: int) -> None:
        """Past a call, whose arguments are no Markdown."""
        self._at, self._fence, self._ticks = at, "", ""

    def is_code(self, at: int) -> bool:
        for token in _TOKENS.finditer(self._text, self._at, at):
            fence, ticks = token["fence"], token["ticks"]
            if fence and not self._fence:
                self._fence = fence
            elif fence:
                if fence.startswith(self._fence) and not (token["item"] or token["info"].strip()):
                    self._fence = ""
            elif not ticks or ticks == self._ticks:
                self._ticks = ""
            elif not self._ticks:
                self._ticks = ticks
        self._at = at
        return bool(self._fence or self._ticks)
