"""Whether a request is repeating its own text, so that a lookup would find its next tokens."""

from array import array
from collections.abc import Sequence

_MATCH = 8  # tokens. On a coding agent's recorded work, 4 and 16 both decode more slowly.


class Text:
    """As bytes, which are searched in tens of microseconds for 100,000 tokens."""

    def __init__(self) -> None:
        self._bytes = bytearray()

    def repeats(self, tokens: Sequence[int]) -> bool:
        """Whether they end as they have before. Each call's tokens go on from the last call's."""
        width = array("i").itemsize
        self._bytes += array("i", tokens[len(self._bytes) // width :])
        return self._bytes.find(self._bytes[-_MATCH * width :], 0, -width) >= 0
