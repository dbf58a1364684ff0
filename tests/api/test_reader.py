"""What the chat template renders is read back, whole and streamed. CHAT_TEMPLATE names another."""

import json
import os
import random
import re
import sys
from pathlib import Path

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from inference_patches.hosts.vllm.api.replies import reader
from inference_patches.hosts.vllm.api.replies.schema import Parameters
from inference_patches.synthetic import tokenizer
from tests.support.scripted import call, reply

TEMPLATE = Path(os.environ.get("CHAT_TEMPLATE", tokenizer.CHAT_TEMPLATE)).read_text()
STRING, INTEGER = {"type": "string"}, {"type": "integer"}
WRITE = {
    "properties": {"path": STRING, "text": STRING, "mode": INTEGER, "note": STRING},
    "required": ["path", "text"],
}
TOOLS = {"write": WRITE, "stop": {}}
CALL = call("write", path="a", text="b")
CALLED = [("write", {"path": "a", "text": "b"})]
END = "\n</parameter>\n</function>\n</tool_call>"
PIECES = [
    *("<tool_call>", "</tool_call>", "<function=write>", "</function>", "<think>", "</think>"),
    *("<parameter=text>", "<parameter=x>", '<parameter name="x">', "</parameter>", "<", "</", ">"),
    *("\n</parameter>\n", END, "<tool_call>\n<function=write>\n<parameter=path>\n", "<|im_start|>"),
    *("```", "\n```\n", "\n```python\n", "\n~~~\n", "`", f"\n```xml\n{CALL}\n```\n", CALL),
    *("\n", "\n", "\n\n", " ", "    ", "\t", "\r\n", "\\", '"', "&amp;", "\0", "\u2028", "\\n"),
    *(
        "word",
        "null",
        "true",
        "12",
        "1.10",
        '{"a": 1}',
        "长城",
        "مرحبا",
        "Привет",
        "👩‍💻",
        "e\u0301",
    ),
]


def rules(tools=TOOLS, **others):
    return reader.Rules(tools=lambda n: Parameters(tools[n]) if n in tools else None, **others)


def plain(parts):
    calls = [(c.name, json.loads(c.arguments)) for part in parts for c in part.calls]
    return "".join(p.thought for p in parts), "".join(p.answer for p in parts), calls


def streamed(pieces, given, is_cut=False):
    stream = reader.Reader(given)
    return plain([*map(stream.feed, pieces[:-1]), stream.finish(pieces[-1], is_cut)])


def read(text, given=None, is_cut=False):
    """Whole, and at every cut."""
    given = given or rules()
    whole = plain([reader.read(text, given, is_cut)])
    assert streamed([*text, ""], given, is_cut) == whole
    for at in range(len(text)):
        assert streamed([text[:at], text[at:], ""], given, is_cut) == whole
    return whole


def some_text(chance):
    return "".join(chance.choices(PIECES, k=chance.choice([0, 1, 2, 4, 8])))


def some_schema(chance, definitions, depth=0):
    """With a value that it takes."""
    kind = chance.choice(
        ["string"] * 4 + ["scalar", "choice"] + ["nested", "wrapped"] * (depth < 3)
    )
    if kind == "string":
        return STRING, some_text(chance)
    if kind == "scalar":
        values = {"integer": chance.randint(-(2**70), 2**70), "number": chance.gauss(0, 1e9)}
        name, value = chance.choice([*values.items(), ("boolean", False), ("null", None)])
        return {"type": name}, value
    if kind == "choice":
        choices = chance.sample(["1", 2, "true", False, "a", None, [1]], 3)
        return {"enum": choices}, choices[0]
    schema, value = some_schema(chance, definitions, depth + 1)
    if kind == "nested":
        key = some_text(chance)
        an_object = {"type": "object", "properties": {key: schema}}, {key: value}
        return chance.choice([an_object, ({"type": "array", "items": schema}, [value])])
    definitions[name := f"d{len(definitions)}"] = schema
    other = {"type": "array" if isinstance(value, str) else "null"}
    wrappers = [{"$ref": f"#/$defs/{name}"}, {"allOf": [schema, {"description": "."}]}]
    return chance.choice([*wrappers, {"anyOf": [other, schema]}, {"oneOf": [schema, other]}]), value


def some_tool(chance):
    definitions, names = {}, chance.sample(["path", "text", "名", "a-b"], chance.randint(0, 4))
    drawn = {name: some_schema(chance, definitions) for name in names}
    properties = {name: schema for name, (schema, _) in drawn.items()}
    schema = {"properties": {"unused": STRING} | properties, "required": names[::2]}
    if chance.random() < 0.3:
        definitions["whole"], schema = schema, {"$ref": "#/$defs/whole"}
    return schema | {"$defs": definitions}, {name: value for name, (_, value) in drawn.items()}


def rendered(thought, answer, calls):
    """What the model writes for this message."""
    functions = [{"function": {"name": name, "arguments": values}} for name, values in calls]
    turn = {"role": "assistant", "reasoning_content": thought, "content": answer}
    question = [{"role": "user", "content": "?"}]
    (prompt,), _ = render_jinja_template(
        [question], chat_template=TEMPLATE, add_generation_prompt=True
    )
    (whole,), _ = render_jinja_template(
        [[*question, turn | {"tool_calls": functions}]], chat_template=TEMPLATE
    )
    assert whole.startswith(prompt)
    return whole.removeprefix(prompt).removesuffix("<|im_end|>\n")


OPENING = r"<tool_call>\s*<function=[^>]+>\s*(<parameter=|</function>)"
CLOSING = r"</function>\s*</tool_call>|</parameter>\n</function>\n<tool_call>"


def is_ambiguous(thought, answer, calls):
    """The cases that docs/design/replies.md lists, in its order."""
    values = [v for _, each in calls for v in each.values()]
    texts = [json.dumps(v) if not isinstance(v, str) else f"\n{v}\n" for v in values]
    loose = "|".join(text.replace(CALL, "WHOLE") for text in texts)
    opens, closes = (bool(re.search(tag, loose)) for tag in (OPENING, CLOSING))

    def has_open_code(text):
        return len(re.findall("`|~~~", re.sub(r"\n```xml\n.*?\n```\n", "", text, flags=re.S))) > 0

    shown = answer.replace(f"\n```xml\n{CALL}\n```\n", "")
    return (
        thought.startswith("<think>")
        or "\n</think>\n\n" in f"\n{thought}\n"
        or (has_open_code(thought) and "\n</think>\n\n" in f"\n{answer}\n\n{loose}")
        or re.search(OPENING, answer if has_open_code(answer) else shown)
        or (has_open_code(answer) and (opens or closes))
        or (opens and closes)
        or re.search(rf"(?:{CLOSING})\s*WHOLE", loose)
        or re.search(r"</parameter> *\r?\n\s*<parameter=|\n<parameter=(path|text)>", loose)
    )


def test_what_the_template_renders_is_read_back():
    tried = 0
    for seed in range(int(os.environ.get("EXAMPLES", 2500))):
        chance = random.Random(seed)
        drawn = {name: some_tool(chance) for name in ("write", "mcp__a.b-c")}
        calls = [
            (name, drawn[name][1]) for name in chance.choices([*drawn], k=chance.randint(0, 3))
        ]
        thought, answer = some_text(chance).strip(), some_text(chance).strip()
        given = rules({name: schema for name, (schema, _) in drawn.items()})
        text = rendered(thought, answer, calls)
        cuts = sorted(chance.choices(range(len(text)), k=chance.choice([1, 5, len(text)])))
        pieces = [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        whole = plain([reader.read(text, given)])
        assert streamed(pieces, given) == whole, seed
        if not is_ambiguous(thought, answer, calls):
            assert json.dumps(whole) == json.dumps((thought, answer, calls)), (seed, text)
            tried += 1
    assert tried > seed / 2


def test_in_any_text_streamed_equals_whole_and_no_word_is_lost():
    for seed in range(3000):
        chance = random.Random(seed)
        pieces = chance.choices([*PIECES, *["\n</think>\n\n"] * 3], k=chance.randint(1, 20))
        given = rules(thinks=seed % 4 > 0, has_grammar=seed % 7 == 0, has_one_call=seed % 5 == 0)
        text, is_cut = "".join(pieces), seed % 3 == 0
        whole = plain([reader.read(text, given, is_cut)])
        assert streamed([*text, ""], given, is_cut) == streamed(pieces, given, is_cut) == whole, (
            seed
        )
        for word in ("word", "长城", "`"):
            assert json.dumps(whole, ensure_ascii=False).count(word) == text.count(word), seed


@pytest.mark.parametrize(
    "thought",
    [
        "I need no <tool_call> here.",
        "It ends at </think>, or at `</think>`.",
        "It ends at </think>\n\nand goes on.",
        "So:\n```\n<think>\nx\n</think>\n\n```\nlike that",
        f"I might write\n{CALL}\nbut will not.",
        CALL,
        "```python\nnever closed",
    ],
)
def test_a_thought_may_mention_any_tag(thought):
    assert read(reply(thought, "Yes.")) == (thought, "Yes.", [])
    assert read(reply(thought, "Yes."), reader.Rules()) == (thought, "Yes.", [])
    assert read(reply(thought, "", CALL)) == (thought, "", CALLED)


@pytest.mark.parametrize(
    "answer",
    [
        f"So:\n```\n{CALL}\n```\nLike that.",
        f"````md\n```\n{CALL}\n```\n{CALL}\n````",
        f"1. ~~~\n{CALL}\n~~~",
        f"Write `{CALL}` for it.",
        f"Write {CALL} for it.",
        "So:\n\n    " + CALL.replace("\n", "\n    ") + "\n\nLike that.",
        "Begin with\n```\n<tool_call>\n<function=write>\n<parameter=path>\n```",
        "A <tool_call> holds <function=write>, and </think> ends a <think>.",
        call("unknown", a=1),
        '<tool_call>\n{"name": "write"}\n</tool_call>',
        "<tool_call>\n<function=write>\n<parameter=path>\na\n</function>\n</tool_call>",
        call("write", mode="1\n</parameter>\n<parameter=mode>\n2"),
        "    indented\n\n\tcode",
    ],
)
def test_what_is_shown_or_cannot_be_read_is_text(answer):
    assert read(reply("Hm.", answer)) == ("Hm.", answer, [])
    assert read(reply("Hm.", answer, CALL)) == ("Hm.", answer, CALLED)


@pytest.mark.parametrize(
    "text",
    [
        '<parameter name="x">1</parameter>',
        "\n\n  blanks \n\n",
        "",
        "a\n</parameter>\nb",
        "a</parameter><parameter=note>b",
        "a\n</parameter>\n<parameter=path>\nb",
        "a\n</parameter>\n<parameter=other>\nb\n",
        "<parameter=x>\n1\n</parameter>\n<parameter=y>\n2\n</parameter>",
        f"a{END}",
        f"a{END}\nb",
        f"# Calls\n{CALL}\n{call('write', note='c')}\nMore.",
        "<tool_call>\n<function=write>\n<parameter=text>\nnever closed",
        "```\n</think>\n\n",
        '{"a": 1}',
    ],
)
def test_a_file_arrives_byte_for_byte(text):
    for values in ({"path": "a", "text": text}, {"text": text, "path": "a", "mode": 6}):
        if "<parameter=path>\nb" in text and "mode" in values:
            continue  # which is ambiguous
        written = reply("Hm.", "Now:", call("write", **values), CALL)
        assert read(written) == ("Hm.", "Now:", [("write", values), *CALLED])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"Hm.\n\n{CALL}", ("Hm.", "", CALLED)),
        (f"Hm.</think>Now:{CALL}", ("Hm.", "Now:", CALLED)),
        ("<think>\nHm.\n</think>\nYes.", ("Hm.", "Yes.", [])),
        (reply("", "A", CALL) + "\nB", ("", "A\nB", CALLED)),
        (reply("", f"{CALL}\nThen:", CALL), ("", "Then:", CALLED * 2)),
        (reply("", "```\nnever closed", CALL), ("", "```\nnever closed", CALLED)),
        (reply("", "", CALL.replace("\n", "")), ("", "", CALLED)),
        (reply("", "", CALL.replace("</parameter>\n<p", "<p")), ("", "", CALLED)),
        (reply("", "", CALL.removesuffix("\n</tool_call>"), CALL), ("", "", CALLED * 2)),
        (reply("", "", call("stop")), ("", "", [("stop", {})])),
        (
            reply("", "", call("write", text="b", why="c")),
            ("", "", [("write", {"text": "b", "why": "c"})]),
        ),
    ],
)
def test_what_models_write_beside_the_template_is_read(text, expected):
    assert read(text) == expected


def test_a_call_that_is_cut_is_text():
    second = call("write", path="a", text=f"# Calls\n{CALL}\nand{END}\nmore")
    stray = second.rindex(END, 0, -1) + len(END)  # where it is whole, for all that anyone can tell
    for length in set(range(1, len(second))) - {stray, stray + 1}:
        text = reply("Hm.", "", CALL, second[:length])
        whole = plain([reader.read(text, rules(), is_cut=True)])
        assert whole == streamed([*text, ""], rules(), True)
        assert whole == ("Hm.", second[:length], CALLED), length
    assert read(f"I might write\n{CALL}", is_cut=True) == (f"I might write\n{CALL}", "", [])


def test_calls_beyond_the_one_allowed_are_text():
    assert read(reply("", "", CALL, CALL), rules(has_one_call=True)) == ("", CALL, CALLED)


def test_plain_text_leaves_at_once():
    stream = reader.Reader(rules())
    pieces = ["a <tool_call> b", "\n</think>\n\n", "c < d <b>", " e"]
    assert [stream.feed(p)[:2] for p in pieces] == [(pieces[0], ""), ("", "")] + [
        ("", p) for p in pieces[2:]
    ]


@pytest.mark.parametrize("doubt", ["</think> here", CALL])
def test_a_doubt_in_the_thought_does_not_hold_the_answer(doubt):
    stream = reader.Reader(rules())
    parts = [stream.feed(piece)[:2] for piece in (f"a {doubt}", " b\n</think>\n\n", "c")]
    assert parts == [("a", ""), (f" {doubt} b", ""), ("", "c")]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"$ref": "#/$defs/point"}, '{"a": 1}', {"a": 1}),
        ({"$ref": "#/$defs/a%20b"}, "1", "1"),
        ({"$ref": "#"}, '{"p": 1}', {"p": 1}),
        ({"$ref": "#/$defs/loop"}, "3", 3),
        ({"$ref": "#/nowhere"}, "[1]", [1]),
        ({"$ref": 5, "type": [{}], "anyOf": 3, "enum": {}}, "x", "x"),
        ({"anyOf": [STRING, {"type": "null"}]}, "null", None),
        ({"anyOf": [STRING, {"type": "null"}]}, "12", "12"),
        ({"type": ["string", "number"]}, "1.10", "1.10"),
        ({"type": ["string", "object"]}, '{"a":1}', {"a": 1}),
        ({"type": "integer", "nullable": True}, "null", None),
        ({"const": 1}, "1", 1),
        (STRING, '"quoted"', '"quoted"'),
        (INTEGER, " 5.0 ", 5),
        (INTEGER, '"5"', 5),
        (INTEGER, "five", "five"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"type": "array"}, '["a\nb"]', ["a\nb"]),
        ({"type": "array"}, '["\\ud83d"]', '["\\ud83d"]'),
        pytest.param({"type": "array"}, "[" * 9999, "[" * 9999, id="deep"),
    ],
)
def test_an_argument_has_its_schemas_type(schema, text, value):
    loop = {"anyOf": [{"$ref": "#/$defs/loop"}, INTEGER]}
    definitions = {"point": {"type": "object"}, "a b": STRING, "loop": loop}
    found = Parameters({"properties": {"p": schema}, "$defs": definitions}).read("p", text)
    assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize("unit", ["a line\n", "\n", "</parameter>\n<parameter=x>\n", END, CALL])
def test_the_steps_grow_with_the_length_alone(unit):
    def steps(size):
        count, text = 0, reply("Hm.", "", call("write", text=unit * (size // len(unit))))

        def counting(*_):
            nonlocal count
            count += 1

        sys.setprofile(counting)
        try:
            streamed(re.findall("(?s).{1,16}", text), rules())
        finally:
            sys.setprofile(None)
        return count

    assert steps(100_000) <= 12 * steps(10_000)
