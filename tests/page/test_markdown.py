"""The model's text stays text, and a growing text comes out as the whole one does."""

import asyncio
import json
import re
from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inference_patches.page import markdown, renderer
from tests.support.browser import MARKUP

PIECES = [
    *("\n", "\n", "\n\n", "\n\n", "\r\n", " ", "  ", "    ", "\t", "word", "é\u2028", "😀"),
    *(
        "# ",
        "- ",
        "-",
        "1",
        ". ",
        "> ",
        "```",
        "```py\n",
        "~~~",
        "---",
        "===",
        "**",
        "`",
        "$",
        "$$",
    ),
    *("| a | b |", "|-|:-:|", "[a]", "[a]: http://b", "(http://c)", "\\(", "\\)", "\\[", "\\]"),
]


class Read(HTMLParser):
    """Python's parser, which shares nothing with the renderer or the sanitiser."""

    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.feed(markdown.render(text, True)["settled"])

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


@settings(max_examples=200)
@given(st.lists(st.sampled_from([*MARKUP, *PIECES]), max_size=8).map("".join))
def test_nothing_runs_or_loads(text):
    page = Read(text)
    active = "script style img iframe svg object embed link meta base form input video mglyph"
    assert not set(page.tags) & set(active.split())
    for name, value in page.attributes:
        assert not name.startswith("on") and name not in ("src", "style", "id", "name")
        assert "href" not in name or re.match("https?:|mailto:", value)


def test_html_is_shown_as_it_was_written():
    text = '<script>alert(1)</script> <b onclick="a()">b</b> List<int> <!-- c -->'
    assert Read(text).text.strip() == text
    assert text in Read(f"```html\n{text}\n```").text


def test_an_image_becomes_a_link():
    page = Read("![a cat](https://example.invalid/?secret)")
    assert page.text.strip() == "Image: a cat"
    assert ("href", "https://example.invalid/?secret") in page.attributes


@pytest.mark.parametrize(
    ("text", "tag"),
    [
        ("```python\ndef f(): pass\n```", "span"),
        ("```no-such-language\na\n```", "pre"),
        ("| a |\n|--:|\n| b<br>c |", "br"),
        ("See https://example.invalid.", "a"),
        (r"$\frac{a}{b}$", "mfrac"),
        (r"\( x^2 \)", "msup"),
        ("\\[\n\\sqrt{2}\n\\]", "msqrt"),
        ("So:\n$$\n\\sqrt{2}\n$$", "msqrt"),
        (r"$\left( x$", "code"),
    ],
)
def test_what_models_write_is_rendered(text, tag):
    assert tag in Read(text).tags


@pytest.mark.parametrize("text", ["It costs $5 and $10.", "Set $HOME and $PATH.", "Run setup.py."])
def test_plain_text_stays_plain(text):
    page = Read(text)
    assert (page.tags, page.text.strip()) == (["p"], text)


@settings(max_examples=300)
@given(st.lists(st.sampled_from(PIECES), max_size=30))
def test_a_text_that_grows_ends_as_the_whole_one(pieces):
    shown, rest = "", ""
    for piece in pieces:
        rest += piece
        part = markdown.render(rest, False)
        shown += part["settled"]
        rest = re.sub(rf"\A(?:[^\r\n]*(?>\r\n|\r|\n)){{{part['lines']}}}", "", rest)
    shown += markdown.render(rest, True)["settled"]
    assert shown == markdown.render("".join(pieces), True)["settled"]


def test_only_the_last_blocks_are_sent_again():
    assert markdown.render("a\n\n" * 100 + "b\nc", False)["lines"] == 200


def test_the_child_is_ended_at_its_time_limit_and_started_again():
    async def render_twice():
        child = renderer.Renderer(seconds=0)
        with pytest.raises(renderer.RenderingError):
            await child.render("first", True)
        child.seconds = 300
        try:
            return json.loads(await child.render("second \ud83d", True))["settled"]
        finally:
            await child.close()

    assert asyncio.run(render_twice()) == "<p>second \ufffd</p>\n"
