"""What the model writes reaches each API's own client, whole and streamed."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.apis import PATHS
from tests.support.scripted import call, reply

STRING = {"type": "string"}
TOOLS = {
    "write": {"type": "object", "properties": {"path": STRING, "text": STRING}},
    "move": {
        "type": "object",
        "properties": {"p": {"$ref": "#/$defs/point"}},
        "$defs": {"point": {"type": "object"}},
    },
}
CALL, CALLED = call("write", path="a", text="b"), ("write", {"path": "a", "text": "b"})
MENTION, FENCED = "I need no <tool_call> here.", f"So:\n```xml\n{CALL}\n```\nLike that."
FILE = '<a>\n  <parameter name="x">1</parameter>\n</parameter>\n<|im_start|>长城 👩‍💻\n</a>\n'
ROWS = {
    "a tag in the thought": (reply(MENTION, "Yes."), (MENTION, "Yes.", [])),
    "a call in a fence": (reply("Hm.", FENCED), ("Hm.", FENCED, [])),
    "a reference": (
        reply("Hm.", "", call("move", p={"a": 1})),
        ("Hm.", "", [("move", {"p": {"a": 1}})]),
    ),
    "tags in a file": (
        reply("Hm.", "Now:", call("write", text=FILE), CALL),
        ("Hm.", "Now:", [("write", {"text": FILE}), CALLED]),
    ),
    "no end of thought": (f"Hm.\n{CALL}", ("Hm.", "", [CALLED])),
    "text behind a call": (reply("Hm.", "", CALL) + "\nDone.", ("Hm.", "Done.", [CALLED])),
    "an unknown tool": (reply("Hm.", call("rm")), ("Hm.", call("rm"), [])),
}

every_api = pytest.mark.parametrize("api", PATHS)
either_way = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@every_api
@either_way
@pytest.mark.parametrize("row", ROWS)
def test_nothing_is_lost_or_invented(server, row, api, stream):
    text, expected = ROWS[row]
    server.say(text, step_tokens=7)
    assert server.ask(api, TOOLS, stream=stream)[:4] == (*expected, False)


@every_api
@either_way
def test_with_no_tools_every_tag_is_text(server, api, stream):
    server.say(reply(MENTION, CALL))
    assert server.ask(api, stream=stream)[:3] == (MENTION, CALL, [])


@every_api
@either_way
def test_with_thinking_off_all_is_the_answer(server, api, stream):
    server.say(f"It ends at </think>.\n\n{CALL}")
    off = {"chat_template_kwargs": {"enable_thinking": False}}
    answer = server.ask(api, TOOLS, stream=stream, extra_body=off)
    assert answer[:3] == ("", "It ends at </think>.", [CALLED])


@every_api
@either_way
def test_a_call_that_the_limit_cuts_is_text(server, api, stream):
    second = call("write", path="a", text="x" * 500)
    server.say(reply("Hm.", "", CALL, second), step_tokens=50)
    answer = server.ask(api, TOOLS, stream=stream, most=400)
    assert answer.is_cut and answer.calls == [CALLED]
    assert second.startswith(answer.answer) and answer.answer.endswith("xx")


@every_api
def test_a_forced_call_is_read_as_any_other(server, api):
    choice = {
        "chat": {"type": "function", "function": {"name": "write"}},
        "responses": {"type": "function", "name": "write"},
        "messages": {"type": "tool", "name": "write"},
    }[api]
    server.say(reply(MENTION, "", call("write", text=FILE)))
    for stream in (False, True):
        answer = server.ask(api, TOOLS, stream=stream, tool_choice=choice)
        assert answer[:3] == (MENTION, "", [("write", {"text": FILE})])


def test_a_custom_tool_and_one_in_a_namespace_are_called(server):
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: PATCH"}
    inner = {"type": "function", "name": "write", "parameters": TOOLS["write"]}
    tools = [
        {"type": "custom", "name": "patch", "format": grammar},
        {"type": "namespace", "name": "files", "description": "", "tools": [inner]},
    ]
    server.say(reply("", "", call("patch", input=FILE), call("files__write", text="12")))
    patch, write = server.submit("responses", tools=tools).json()["output"]
    assert "start: PATCH" in server.turns[-1].prompt and patch["input"] == FILE
    assert (write["namespace"], json.loads(write["arguments"])) == ("files", {"text": "12"})


@every_api
@either_way
def test_a_cached_prefix_is_reported(server, api, stream):
    question = [{"role": "user", "content": str(random.Random(api).randbytes(100))}]
    for _ in range(2):
        fields = {"input" if api == "responses" else "messages": question}
        cached = server.ask(api, stream=stream, **fields).cached
    assert cached == server.turns[-1].cached > 100


def test_streams_are_kept_alive_through_a_prefill_and_a_held_call(server):
    signs = {"chat": ": keep-alive", "responses": "event: response.in_progress"}
    text = reply("PONDER", "", call("write", text="x" * 200))
    server.say(text, prefill_seconds=2.3, step_tokens=60, step_seconds=0.6)

    def listen(api):
        function = {"name": "write", "parameters": TOOLS["write"]}
        tool = {
            "chat": {"type": "function", "function": function},
            "responses": {"type": "function", **function},
            "messages": {"name": "write", "input_schema": TOOLS["write"]},
        }[api]
        before, _, after = server.submit(api, tools=[tool], stream=True).text.partition("PONDER")
        sign = signs.get(api, "event: ping")
        assert before.count(sign) >= 2 and sign in after.partition("xxx")[0], api

    with ThreadPoolExecutor(6) as pool:
        answers = pool.map(lambda api: server.ask(api, TOOLS, stream=True), PATHS)
        list(pool.map(listen, PATHS))
        assert all(answer.calls == [("write", {"text": "x" * 200})] for answer in answers)
