"""Splits the body of a call into its arguments."""

import re
from typing import Any, NamedTuple

from inference_patches.hosts.vllm.api.replies.schema import Parameters

OPENER = re.compile(r"\s*<parameter=(?P<name>[^<>\n]{1,256})>")
CLOSER = "</parameter>"
_TAGS = re.compile(
    r"(?P<closer></parameter>(?P<gap>\s{0,16}))?<parameter=(?P<name>[^<>\n]{1,256})>|</parameter>"
)
_ANY_TAG = re.compile(r"</?(?:parameter|function|tool_call)\b")


class _Seam(NamedTuple):
    """Where one argument may end, and the next begin."""

    name: str
    start: int
    end: int
    is_exact: bool  # laid out as the chat template does
    is_closed: bool  # the earlier argument has its closing tag
    is_in_a_call: bool  # that an argument holds, from its first tag to its last
    depth: int  # of the parameters that the earlier value has opened


def _seams(body: str, start: int, nested: list[range]) -> list[_Seam]:
    seams, depth, spans = [], 0, iter(nested)
    span, is_in_lines = next(spans, None), body.startswith("\n", start)
    for tag in _TAGS.finditer(body, start):
        while span and span.stop <= tag.start():
            span = next(spans, None)
        if not tag["name"]:
            depth = max(0, depth - 1)
            continue
        begins_a_line, is_closed = body[tag.start() - 1] == "\n", bool(tag["closer"])
        is_exact = begins_a_line and tag["gap"] == "\n" and body.startswith("\n", tag.end())
        is_nested = bool(span and tag.start() in span)
        if ("\n" in tag["gap"] or not is_in_lines) if is_closed else begins_a_line:
            name = tag["name"].strip()
            seams.append(_Seam(name, *tag.span(), is_exact, is_closed, is_nested, depth))
        depth += not is_closed
    return seams


def _between(body: str, start: int, end: int) -> str:
    return body[start:end].removeprefix("\n").removesuffix("\n")


def _chosen(body: str, first: _Seam, seams: list[_Seam], schema: Parameters) -> list[_Seam]:
    """One for each name, since no argument is given twice."""
    best: dict[str, _Seam] = {first.name: first}
    for seam in sorted(seams, key=lambda s: (s.is_in_a_call, not s.is_exact, s.depth > 0)):
        is_plain = seam.is_closed and not seam.is_in_a_call
        if seam.name in schema.declared:
            counts = seam.name in schema.required or (
                is_plain and (seam.is_exact or not seam.depth)
            )
        else:
            counts = is_plain and not seam.depth
        if counts:
            best.setdefault(seam.name, seam)
    chosen = sorted(best.values(), key=lambda seam: seam.start)
    if schema.takes_any_name:
        return chosen
    # Models do add a short parameter that the tool lacks, which must not end up in a file.
    ends = [seam.start for seam in chosen[1:]] + [len(body)]
    values = [_between(body, seam.end, end) for seam, end in zip(chosen, ends, strict=True)]
    return [first] + [
        seam
        for seam, earlier, value in zip(chosen[1:], values, values[1:], strict=False)
        if seam.name in schema.declared
        or not ("\n" in value or _ANY_TAG.search(earlier) or _ANY_TAG.search(value))
    ]


def read(body: str, nested: list[range], schema: Parameters) -> dict[str, Any] | None:
    """None if it cannot be read. `nested` are the places of whole calls within it, in order."""
    if not (body := body.rstrip()):
        return {}
    if not (opener := OPENER.match(body)) or not body.endswith(CLOSER):
        return None
    body = body.removesuffix(CLOSER)
    first = _Seam(opener["name"].strip(), 0, opener.end(), True, True, False, 0)
    chosen = _chosen(body, first, _seams(body, first.end, nested), schema)
    arguments = {}
    for seam, end in zip(chosen, [*(seam.start for seam in chosen[1:]), len(body)], strict=True):
        value = arguments[seam.name] = schema.read(seam.name, _between(body, seam.end, end))
        if isinstance(value, str) and CLOSER in value and not schema.takes(seam.name, value):
            return None  # such as a number that is given twice
    return arguments
