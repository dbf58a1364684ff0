"""A coding agent's conversations as token ids: read from a file, or made up like real ones."""

import codecs
import itertools
import lzma
import math
import random
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from inference_patches.errors import SetupError

# Medians and means in tokens, of 471 recorded turns. 59% of their replies continue earlier text.
_ADDED, _REPLY = (72, 488), (87, 300)
_COPIED_RUN, _NEW_RUN = (9, 22), (3, 5)
_MADE_UP_TOKENS, _MADE_UP_IDS, _LONGEST_PART = 100_000, 20_000, 6000


class Turn(NamedTuple):
    """Its prompt is all earlier turns, and then `added`."""

    added: list[int]
    reply: list[int]


Trace = list[list[Turn]]


class Request(NamedTuple):
    prompt: list[int]
    reply: list[int]


def read(path: Path) -> Trace:
    """Ids are renumbered by first appearance, so that a small vocabulary holds them."""
    import pydantic  # one of vLLM's dependencies, which the other suites can do without

    try:
        stored = path.read_bytes()
        text = lzma.decompress(stored) if path.suffix == ".xz" else stored
        trace = pydantic.TypeAdapter(Trace).validate_json(text.removeprefix(codecs.BOM_UTF8))
    except (OSError, lzma.LZMAError) as error:
        raise SetupError(f"Cannot read the trace {path}: {error}") from error
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise SetupError(
            f'{path} is no list of conversations, each a list of {{"added": IDS, "reply": IDS}}. '
            f"At {list(first['loc'])}: {first['msg']}."
        ) from error
    trace = [turns for turns in trace if turns]
    if not all(turns[0].added for turns in trace):
        raise SetupError(f"A conversation of {path} begins with no prompt.")
    if not any(turn.reply[1:] for turns in trace for turn in turns):
        raise SetupError(f"No reply of {path} has a second token, so there is no decoding to time.")
    numbers: dict[int, int] = {}
    for part in (part for turns in trace for turn in turns for part in turn):
        part[:] = [numbers.setdefault(token, len(numbers)) for token in part]
    return trace


def made_up(tokens: int = _MADE_UP_TOKENS, ids: int = _MADE_UP_IDS) -> Trace:
    """One conversation, in which runs of new tokens alternate with copies of earlier text."""
    draw, turns = random.Random(0), []
    text: list[int] = []
    zipf = list(itertools.accumulate(1 / rank for rank in range(1, ids + 1)))

    def length(median: int, mean: int) -> int:
        spread = math.sqrt(2 * math.log(mean / median))
        return min(math.ceil(draw.lognormvariate(math.log(median), spread)), _LONGEST_PART)

    def written(count: int) -> list[int]:
        start = len(text)
        while len(text) < start + count:
            text.extend(draw.choices(range(ids), cum_weights=zipf, k=length(*_NEW_RUN)))
            source = draw.randrange(len(text))
            text.extend(text[source : source + length(*_COPIED_RUN)])
        del text[start + count :]
        return text[start:]

    while len(text) < tokens:
        turns.append(Turn(written(length(*_ADDED)), written(length(*_REPLY))))
    return [turns[:-1] or turns]


def requests(turns: list[Turn]) -> Iterator[Request]:
    text: list[int] = []
    for added, reply in turns:
        if reply:
            yield Request(text + added, reply)
        text += added + reply


def longest(trace: Trace) -> int:
    return max(sum(len(turn.added) + len(turn.reply) for turn in turns) for turns in trace)
