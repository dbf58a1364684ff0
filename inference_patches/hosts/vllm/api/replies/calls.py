"""Finds the calls in a finished text, by matching their tags as brackets."""

import json
import re
from collections.abc import Callable
from typing import NamedTuple

import regex

from inference_patches.hosts.vllm.api.replies import arguments
from inference_patches.hosts.vllm.api.replies.markdown import Markdown
from inference_patches.hosts.vllm.api.replies.schema import Parameters

Tools = Callable[[str], Parameters | None]  # by name

OPENING = regex.compile(r"<tool_call>\s{0,16}<function=")  # `regex` also matches a part of it
_BRACKETS = re.compile(
    OPENING.pattern + r"(?P<name>[^<>\n]{1,256})>(?=\s{0,16}(?:<parameter=|</function>))"
    r"|</function>\s{0,16}</tool_call>"
    r"|(?<=</parameter>\n)</function>\n(?=<tool_call>)"  # models forget it between two calls
)
_BLANK = re.compile(r"\s*")
_INDENT = re.compile(r"(?:\A|\n)(?: {4,}|[ \t]*\t[ \t]*)\Z")
_LINE_START = re.compile(r"(?:\A|\n) *\Z")
_LOOK_BACK = 64


class Call(NamedTuple):
    start: int
    end: int
    name: str
    arguments: str  # as JSON


class _Brackets:
    """Each list has an entry for each bracket, and two passes fill them all."""

    def __init__(self, text: str, is_cut: bool) -> None:
        self.text, self.is_cut = text, is_cut
        self.tags = tags = list(_BRACKETS.finditer(text))
        self.partner: list[int | None] = [None] * len(tags)
        unclosed: list[int] = []
        for at, tag in enumerate(tags):
            if tag["name"]:
                unclosed.append(at)
            elif unclosed:
                self.partner[unclosed.pop()] = at

        self.is_final = [not tag["name"] and self._ends_as_a_call_does(tag) for tag in tags]
        # From each bracket on: the first final one, and the first that has no opening partner.
        self._final: list[int | None] = [None] * (len(tags) + 1)
        self._stray: list[int | None] = [None] * (len(tags) + 1)
        self.reaches_the_end = [False] * (len(tags) + 1)  # with nothing but calls
        for at in reversed(range(len(tags))):
            counts, partner = self.is_final[at] and self._ends_an_argument(at), self.partner[at]
            self._final[at] = at if counts else self._final[at + 1]
            self._stray[at] = at if counts else self._stray[(partner or at) + 1]
            if partner and self.is_final[partner] and not is_cut:
                is_last = self._after_blanks(tags[partner]) == len(text)
                self.reaches_the_end[at] = is_last or self.reaches_the_end[partner + 1]

    def _after_blanks(self, tag: re.Match[str]) -> int:
        blanks = _BLANK.match(self.text, tag.end())
        return blanks.end() if blanks else tag.end()

    def _ends_as_a_call_does(self, tag: re.Match[str]) -> bool:
        """The chat template lets only another call follow, or the end."""
        at = self._after_blanks(tag)
        return bool(OPENING.match(self.text, at, partial=True))

    def before(self, at: int) -> str:
        start = self.tags[at].start()
        return self.text[max(0, start - _LOOK_BACK) : start]

    def _ends_an_argument(self, at: int) -> bool:
        return self.before(at).rstrip().endswith(arguments.CLOSER)

    def end(self, at: int) -> int | None:
        """An argument may hold brackets that have no partner."""
        if (partner := self.partner[at]) is None:
            return None if self.is_cut else self._final[at]
        if self.is_final[partner] or not arguments.OPENER.match(self.text, self.tags[at].end()):
            return partner
        return self._stray[partner + 1] or partner

    def arguments(self, at: int, end: int, schema: Parameters) -> str | None:
        start, nested, inner = self.tags[at].end(), [], at + 1
        while inner < end:
            if (partner := self.partner[inner]) and partner < end:
                nested.append(
                    range(self.tags[inner].start() - start, self.tags[partner].end() - start)
                )
                inner = partner
            inner += 1
        values = arguments.read(self.text[start : self.tags[end].start()], nested, schema)
        return None if values is None else json.dumps(values, ensure_ascii=False)


def find(text: str, tools: Tools, is_cut: bool) -> list[Call]:
    """`is_cut` says that the model had more to write."""
    brackets, markdown, calls = _Brackets(text, is_cut), Markdown(text), []
    taken = -1  # the last bracket that has been dealt with
    for at, tag in enumerate(brackets.tags):
        if at <= taken or not tag["name"]:
            continue
        schema, before = tools(name := tag["name"].strip()), brackets.before(at)
        is_indented = _INDENT.search(before)
        if markdown.is_code(tag.start()) or is_indented or not schema:
            # Code that is never closed hides no call at the end.
            end, counts = brackets.partner[at], brackets.reaches_the_end[at] and not is_indented
        elif _LINE_START.search(before) or (taken == at - 1 >= 0 and brackets.is_final[taken]):
            if (end := brackets.end(at)) is None:
                break  # all the rest lies within a call that never closed
            counts = brackets.is_final[end] or not is_cut
        else:  # within a sentence
            end = brackets.partner[at] and brackets.end(at)
            counts = bool(end and brackets.is_final[end])
        if end is None:
            if is_cut and not markdown.is_code(tag.start()):
                break
            continue
        taken, stop = end, brackets.tags[end].end()
        if counts and schema and (values := brackets.arguments(at, end, schema)):
            calls.append(Call(tag.start(), stop, name, values))
            markdown.skip_to(stop)
    return calls
