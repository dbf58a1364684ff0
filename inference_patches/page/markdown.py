"""Turns a model's Markdown into HTML that runs nothing and loads nothing.

Run as a program, it answers each line of JSON with another, for renderer.py.
"""

import functools
import json
import re
import signal
import sys
from collections.abc import Sequence
from html import escape
from typing import Any, TypedDict

import nh3
import pygments
from latex2mathml.converter import convert
from markdown_it import MarkdownIt
from markdown_it.token import Token
from markdown_it.tree import SyntaxTreeNode
from mdit_py_plugins.dollarmath import dollarmath_plugin
from mdit_py_plugins.gfm_autolink import gfm_autolink_plugin
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name
from pygments.util import ClassNotFound

_LONGEST_GROWING_CODE = 6000  # characters. Beyond it, code gets its colours once it is whole
_LONGEST_CODE = 100_000
_TEXT_TAGS = """a blockquote br code del div em h1 h2 h3 h4 h5 h6 hr li ol p pre s span strong table
    tbody td th thead tr ul"""
_MATH_TAGS = """math menclose mfrac mi mn mo mover mpadded mphantom mroot mrow mspace msqrt mstyle
    msub msubsup msup mtable mtd mtext mtr munder munderover"""
_MATH_ATTRIBUTES = """accent columnalign display displaystyle fence form linethickness mathvariant
    movablelimits notation stretchy width"""
_SANITIZER = nh3.Cleaner(
    tags={*_TEXT_TAGS.split(), *_MATH_TAGS.split()},
    attributes={
        **{tag: set(_MATH_ATTRIBUTES.split()) for tag in _MATH_TAGS.split()},
        **{"a": {"href"}, "ol": {"start"}, "td": {"align"}, "th": {"align"}},
        **{"span": {"class"}, "div": {"class"}},
    },
    set_tag_attribute_values={"a": {"target": "_blank"}},
    url_schemes={"http", "https", "mailto"},
    url_relative="deny",
)
# Besides TeX's dollars, models write LaTeX's own delimiters.
_BRACKETED_MATH = re.compile(r"\\\((.{1,2000}?)\\\)|\\\[(.{1,4000}?)\\\]", re.DOTALL)
_BREAK = re.compile(r"<br ?/?>")


class Rendered(TypedDict):
    """While a text grows, only the part after its first `lines` needs to be sent again."""

    settled: str
    lines: int
    growing: str


def _math(source: str, display: bool) -> str:
    try:
        markup = convert(source, display="block" if display else "inline")
    except Exception:  # it has a class for each mistake, with no common base
        return f"<code>{escape(source)}</code>"
    return str(markup)


def _bracketed_math(state: Any, silent: bool) -> bool:
    found = _BRACKETED_MATH.match(state.src, state.pos, state.posMax)
    if found and not silent:
        kind = "math_inline" if found[1] else "math_inline_double"
        state.push(kind, "math", 0).content = found[1] or found[2]
    state.pos = found.end() if found else state.pos
    return bool(found)


def _line_break(state: Any, silent: bool) -> bool:
    """The one tag that is taken: a table's cell has no other way to break a line."""
    found = _BREAK.match(state.src, state.pos, state.posMax)
    if found and not silent:
        state.push("hardbreak", "br", 0)
    state.pos = found.end() if found else state.pos
    return bool(found)


def _code(renderer: Any, tokens: Sequence[Token], at: int, options: Any, env: Any) -> str:
    text, language = tokens[at].content, next(iter(tokens[at].info.split()), "")
    markup = escape(text)
    if len(text) <= (_LONGEST_GROWING_CODE if env["is_growing"] else _LONGEST_CODE):
        try:
            lexer = get_lexer_by_name(language, stripnl=False, ensurenl=False)
            markup = pygments.highlight(text, lexer, HtmlFormatter(nowrap=True))
        except ClassNotFound:
            pass
    label = f'<div class="language">{escape(language[:40])}</div>'
    return f'<div class="code">{label}<pre><code>{markup}</code></pre></div>'


def _image(renderer: Any, tokens: Sequence[Token], at: int, options: Any, env: Any) -> str:
    """A link. Fetching it would tell another site whatever the model put in its address."""
    source = str(tokens[at].attrs["src"])
    return f'<a href="{escape(source)}">Image: {escape(tokens[at].content or source)}</a>'


def _cell(renderer: Any, tokens: Sequence[Token], at: int, options: Any, env: Any) -> str:
    """The page's security policy allows no inline style."""
    side = str(tokens[at].attrs.get("style", "")).removeprefix("text-align:")
    return f'<{tokens[at].tag} align="{side or "left"}">'


def _formula(renderer: Any, tokens: Sequence[Token], at: int, options: Any, env: Any) -> str:
    return _math(tokens[at].content.strip(), display=tokens[at].type != "math_inline")


@functools.cache
def _parser() -> MarkdownIt:
    parser = MarkdownIt("commonmark", {"html": False, "breaks": True})
    parser.enable(["table", "strikethrough"]).use(gfm_autolink_plugin)
    # "$5 and $10" is no formula.
    strictly = {"allow_space": False, "allow_digits": False, "allow_labels": False}
    parser.use(dollarmath_plugin, double_inline=True, allow_blank_lines=False, **strictly)
    parser.inline.ruler.before("escape", "bracketed_math", _bracketed_math)
    parser.inline.ruler.before("html_inline", "line_break", _line_break)
    # A definition would change text that has long been shown, and then vanish itself.
    parser.disable("reference")
    rules = {
        _code: ("fence", "code_block"),
        _image: ("image",),
        _cell: ("th_open", "td_open"),
        _formula: ("math_inline", "math_inline_double", "math_block"),
    }
    for rule, kinds in rules.items():
        for kind in kinds:
            parser.add_render_rule(kind, rule)
    return parser


def _html(blocks: Sequence[SyntaxTreeNode], is_growing: bool) -> str:
    parser, tokens = _parser(), [token for block in blocks for token in block.to_tokens()]
    markup = parser.renderer.render(tokens, parser.options, {"is_growing": is_growing})
    return _SANITIZER.clean(markup)


def _settled(blocks: Sequence[SyntaxTreeNode], lines: Sequence[str]) -> tuple[int, int]:
    """How many blocks no later text can change, and their lines.

    They end at a blank line, which a whole line follows that starts another block.
    """
    for at in reversed(range(1, len(blocks))):
        start, _ = blocks[at].map or (0, 0)
        if start < len(lines) - 1 and not lines[start - 1].strip(" \t"):
            return at, start
    return 0, 0


def render(text: str, is_whole: bool) -> Rendered:
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # half an emoji
    lines = re.split(r"\r\n?|\n", text)
    blocks = SyntaxTreeNode(_parser().parse(text)).children
    count, line = (len(blocks), len(lines)) if is_whole else _settled(blocks, lines)
    settled, growing = _html(blocks[:count], False), _html(blocks[count:], True)
    return {"settled": settled, "lines": line, "growing": growing}


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C reaches the server's whole group
    for request in sys.stdin:
        print(json.dumps(render(*json.loads(request))), flush=True)
