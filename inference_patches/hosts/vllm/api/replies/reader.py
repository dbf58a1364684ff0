"""Reads a reply as it is written.

Text leaves at once, up to the first tag whose meaning depends on what follows. The rest is held, in
a thought until that ends. The finished reply is read as a whole, so a stream cannot differ from it.
"""

import bisect
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import regex

from inference_patches.hosts.vllm.api.replies import calls
from inference_patches.hosts.vllm.api.replies.calls import Call, Tools
from inference_patches.hosts.vllm.api.replies.markdown import Markdown

THINK, END_OF_THOUGHT = "<think>", "</think>"
_BLANK_LINE = "\n\n"


class Reply(NamedTuple):
    """Or a part of one."""

    thought: str = ""
    answer: str = ""
    calls: Sequence[Call] = ()


@dataclass(frozen=True)
class Rules:
    """What the request lets the model write."""

    thinks: bool = True
    tools: Tools | None = None
    has_one_call: bool = False  # at most
    has_grammar: bool = False  # which takes over at the first end of thought

    def calls(self, text: str, is_cut: bool) -> list[Call]:
        found = calls.find(text, self.tools, is_cut) if self.tools else []
        return found[:1] if self.has_one_call else found


def _is_exact(text: str, at: int) -> bool:
    """Whether this end of thought is laid out as the chat template does."""
    begins_a_line = at == 0 or text[at - 1] == "\n"
    return begins_a_line and text.startswith(_BLANK_LINE, at + len(END_OF_THOUGHT))


def _end_of_thought(text: str, rules: Rules, is_cut: bool) -> int | None:
    """Of those that the text holds, the one that looks the least like a mention."""
    markdown, doubts = Markdown(text), []
    for at in (tag.start() for tag in re.finditer(END_OF_THOUGHT, text)):
        is_exact, is_code = _is_exact(text, at), markdown.is_code(at)
        if rules.has_grammar or (is_exact and not is_code):
            return at
        after = text[at + len(END_OF_THOUGHT) : at + len(END_OF_THOUGHT) + 1]
        in_a_sentence = text[at - 1 : at] == " " and after != "\n"
        if not (is_cut and (in_a_sentence or is_code) and not is_exact):
            doubts.append((not is_exact, is_code, in_a_sentence, at))
    if doubts and min(doubts)[0]:  # a call that comes with no end of thought may hold one
        edges = [edge for call in rules.calls(text, is_cut) for edge in (call.start, call.end)]
        doubts = [doubt for doubt in doubts if bisect.bisect(edges, doubt[-1]) % 2 == 0]
    return min(doubts)[-1] if doubts else None


def _without(text: str, found: Sequence[Call]) -> str:
    """The blanks in front of a call belong to it."""
    if not found:
        return text
    starts = [0, *(call.end for call in found)]
    parts = [text[a : call.start].rstrip() for a, call in zip(starts, found, strict=False)]
    rest = text[starts[-1] :]
    return parts[0] + ("".join(parts[1:]) + (rest if rest.strip() else "")).lstrip(
        "" if parts[0] else "\n"
    )


def _without_opening(text: str) -> str:
    """Some templates leave it to the model to begin its thought."""
    return text.removeprefix(THINK)


def read(text: str, rules: Rules, is_cut: bool = False) -> Reply:
    thought = ""
    if rules.thinks:
        text = _without_opening(text)
        if (end := _end_of_thought(text, rules, is_cut)) is None:
            # A call ends the thought too. Before a cut it may be a draft.
            found = [] if is_cut else rules.calls(text, is_cut)
            if not found:
                return Reply(text.strip("\n"))
            start = found[0].start
            found = [c._replace(start=c.start - start, end=c.end - start) for c in found]
            return Reply(text[:start].rstrip().lstrip("\n"), _without(text[start:], found), found)
        thought, text = text[:end].strip("\n"), text[end + len(END_OF_THOUGHT) :].lstrip("\n")
    found = rules.calls(text, is_cut)
    return Reply(thought, _without(text, found), found)


class _Passage:
    """A thought or an answer. Blanks at its end wait, since they may belong to a tag."""

    def __init__(self, skips_newlines: bool) -> None:
        self.sent, self._skips_newlines = 0, skips_newlines
        self._blanks: list[str] = []

    def add(self, text: str) -> str:
        if self._skips_newlines:
            text = text.lstrip("\n")
            self._skips_newlines = not text
        if not (kept := text.rstrip()):
            self._blanks.append(text)
            return ""
        sent, self._blanks = "".join(self._blanks) + kept, [text[len(kept) :]]
        self.sent += len(sent)
        return sent


_END = regex.compile(END_OF_THOUGHT + "(?s:..)")
_END_OR_CALL = regex.compile(f"{_END.pattern}|{calls.OPENING.pattern}")
_EXACT_END = regex.compile("\n" + END_OF_THOUGHT + _BLANK_LINE)


class Reader:
    """Takes time in proportion to the reply's length, however it is cut into pieces."""

    def __init__(self, rules: Rules) -> None:
        self._rules, self.is_thinking = rules, rules.thinks
        self._thought, self._answer = _Passage(True), _Passage(rules.thinks)
        self._pieces: list[str] = []
        self._tail = ""  # which may be the start of a tag
        self._is_holding, self._may_open = False, rules.thinks
        self._is_in_doubt = False  # whether the thought has ended

    def _up_to(self, tags: regex.Pattern | None) -> tuple[str, bool]:
        """Takes the text before a tag from the tail. Also says whether that tag is whole."""
        text = self._tail
        tag = tags.search(text, partial=True) if tags else None
        at = tag.start() if tag else len(text)
        self._tail = text[at:]
        return text[:at], bool(tag and not tag.partial)

    def _think(self) -> str:
        if self._may_open:
            if THINK.startswith(self._tail):
                return ""
            self._tail, self._may_open = _without_opening(self._tail), False
        sent = ""
        if not self._is_in_doubt:
            text, self._is_in_doubt = self._up_to(_END_OR_CALL if self._rules.tools else _END)
            sent = self._thought.add(text)
            if not self._is_in_doubt:
                return sent
            if (rest := self._end_the_thought()) is not None:
                return sent + rest
        if self._up_to(_END if self._rules.has_grammar else _EXACT_END)[1]:
            self._tail = self._tail.removeprefix("\n")
            rest = self._end_the_thought()
            self._is_holding = rest is None  # it lies in code, which may never close
            sent += rest or ""
        return sent

    def _end_the_thought(self) -> str | None:
        """Returns what is left of it, if the tail surely begins with its end."""
        whole = _without_opening("".join(self._pieces))
        at = len(whole) - len(self._tail)
        is_sure = self._rules.has_grammar or (
            _is_exact(whole, at) and not Markdown(whole).is_code(at)
        )
        if not (is_sure and self._tail.startswith(END_OF_THOUGHT)):
            return None
        self._tail, self.is_thinking = self._tail.removeprefix(END_OF_THOUGHT), False
        return self._rest_of(whole[:at].strip("\n"))

    def _rest_of(self, thought: str) -> str:
        rest, self._thought.sent = thought[self._thought.sent :], len(thought)
        return rest

    def feed(self, text: str) -> Reply:
        self._pieces.append(text)
        if self._is_holding:
            return Reply()
        self._tail += text
        thought = self._think() if self.is_thinking else ""
        if self.is_thinking:
            return Reply(thought)
        text, self._is_holding = self._up_to(calls.OPENING if self._rules.tools else None)
        return Reply(thought, self._answer.add(text))

    def finish(self, text: str, is_cut: bool) -> Reply:
        """Returns all that has not left yet."""
        whole = read("".join(self._pieces) + text, self._rules, is_cut)
        return Reply(self._rest_of(whole.thought), whole.answer[self._answer.sent :], whole.calls)
