"""No message ends a conversation, and a malformed request gets a short 400."""

import json
import re

import pytest
from anthropic.types import beta as anthropic
from openai.types import chat, responses

from tests.support.apis import PATHS, QUESTION, with_an_image
from tests.support.examples import IMAGE, examples
from tests.support.scripted import MODEL, data_url, png

ANSWER = {"role": "assistant", "content": "Warm."}
USE = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
PDF = {"type": "base64", "media_type": "application/pdf", "data": "JVBERi0="}
FUNCTION = {"name": "look", "parameters": {"type": "object"}}

every_api = pytest.mark.parametrize("api", PATHS)


def turns(api, messages):
    return {"input" if api == "responses" else "messages": messages}


def result(*blocks):
    block = {"type": "tool_result", "tool_use_id": "1", "content": list(blocks)}
    return [QUESTION, {"role": "assistant", "content": [USE]}, {"role": "user", "content": [block]}]


def _in_a_turn(role):
    return lambda block: {"messages": [QUESTION, {"role": role, "content": [block]}, QUESTION]}


DEFINED = {
    "a user's block": ("messages", anthropic.BetaContentBlockParam, _in_a_turn("user")),
    "a reply's block": ("messages", anthropic.BetaContentBlockParam, _in_a_turn("assistant")),
    "Anthropic's tool": ("messages", anthropic.BetaToolUnionParam, lambda t: {"tools": [t]}),
    "a message": ("chat", chat.ChatCompletionMessageParam, lambda m: {"messages": [QUESTION, m]}),
    "a chat's tool": ("chat", chat.ChatCompletionToolUnionParam, lambda t: {"tools": [t]}),
    "an item": (
        "responses",
        responses.ResponseInputItemParam,
        lambda item: {"input": [QUESTION, item, QUESTION]},
    ),
    "a response's tool": ("responses", responses.ToolParam, lambda t: {"tools": [t]}),
}


def tags(value):
    """What chooses its branches."""
    return tuple(re.findall(r'"(?:type|role)": "(\w+)"', json.dumps(value)))


@pytest.mark.parametrize("kind", DEFINED)
def test_whatever_an_api_defines_is_taken(server, kind, request):
    api, defined, place = DEFINED[kind]
    values = examples(defined)
    if not request.config.getoption("--full"):
        values = list({tags(value)[:2]: value for value in reversed(values)}.values())
    server.say("")
    answers = ((value, server.submit(api, **place(value))) for value in values)
    refused = [(str(value)[:300], answer.text) for value, answer in answers if answer.is_error]
    assert len(values) > 1 and not refused


@every_api
def test_an_image_in_a_result_is_seen(server, api):
    assert "left out" not in server.prompt(api, **with_an_image(api, IMAGE))
    assert server.turns[-1].images == 1


@every_api
@pytest.mark.parametrize(
    "url",
    [
        data_url(b"no image"),
        data_url(png()[:60]),
        data_url(png((1, 900))),
        "data:image/png;base64,",
    ],
    ids=["text", "cut", "narrow", "empty"],
)
def test_an_image_that_cannot_be_read_becomes_a_note(server, api, url):
    assert "An image was left out" in server.prompt(api, **with_an_image(api, url))


def test_a_file_that_names_the_images_token_does_not_take_its_place(server):
    messages = with_an_image("chat", IMAGE)["messages"]
    source = {"role": "user", "content": "<|vision_start|><|image_pad|><|vision_end|>"}
    assert "image_pad" in server.prompt("chat", messages=[source, *messages]).partition("warm")[0]
    assert server.turns[-1].images == 1
    assert server.submit("chat", messages=[source]).is_success


def test_a_reference_to_a_tool_names_it(server):
    tools = [{"name": "look", "input_schema": {"type": "object"}, "defer_loading": True}]
    messages = result({"type": "tool_reference", "tool_name": "look"})
    assert "The tool look is ready" in server.prompt("messages", messages=messages, tools=tools)


def test_a_pdf_becomes_a_note_and_a_text_is_read(server):
    pdf = {"type": "document", "source": PDF, "title": "a.pdf"}
    text = {"type": "document", "source": {"type": "text", "data": "CONTENTS"}}
    for messages in (result(pdf, text), [{"role": "user", "content": [pdf, text]}]):
        prompt = server.prompt("messages", messages=messages)
        assert "The file a.pdf was left out" in prompt and "CONTENTS" in prompt


@pytest.mark.parametrize(
    ("api", "fields"),
    [
        ("messages", {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}),
        ("responses", {"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}),
        ("chat", {"web_search_options": {}}),
    ],
)
def test_the_model_is_told_of_a_tool_that_cannot_run(server, api, fields):
    assert "do not call them: web_search" in server.prompt(api, **fields)


@every_api
def test_a_strict_tool_whose_schema_makes_no_grammar_is_taken(server, api):
    schema = {"type": "object", "properties": {"a": {"type": "string", "pattern": r"(?=a)\p{L}"}}}
    function = {"name": "look", "parameters": schema, "strict": True}
    tool = {
        "chat": {"type": "function", "function": function},
        "responses": {"type": "function", **function},
        "messages": {"name": "look", "input_schema": schema, "strict": True},
    }[api]
    assert "(?=a)" in server.prompt(api, tools=[tool])


@pytest.mark.parametrize(
    ("api", "fields"),
    [
        ("messages", {"thinking": {"type": "adaptive", "display": "titles"}}),
        ("messages", {"thinking": {"type": "enabled", "budget_tokens": 31999}}),
        ("responses", {"truncation": None, "prompt_cache_options": {"ttl": "12h"}}),
        ("responses", {"include": ["reasoning.encrypted_content"], "service_tier": "ultrafast"}),
    ],
)
def test_a_setting_for_the_apis_own_vendor_is_taken(server, api, fields):
    assert "How warm" in server.prompt(api, **fields)


@pytest.mark.parametrize("frames", [1, 4])
def test_a_video_is_seen_unless_it_has_one_frame(server, frames):
    url = "data:video/jpeg;base64," + ",".join([IMAGE.partition(",")[2]] * frames)
    content = [{"type": "video_url", "video_url": {"url": url}}]
    prompt = server.prompt("chat", messages=[{"role": "user", "content": content}])
    assert ("A video was left out" if frames == 1 else "<|video_pad|>") in prompt


def test_a_conversation_needs_no_question(server):
    system = {"role": "system", "content": "RULES"}
    asked = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    answered = {"role": "tool", "tool_call_id": "1", "content": "SEEN"}
    assert "RULES" in server.prompt("chat", messages=[system])
    assert "RULES" in server.prompt("responses", input=[system])
    messages = [system, {"role": "assistant", "tool_calls": [asked]}, answered]
    assert "SEEN" in server.prompt("chat", messages=messages)
    assert "SEEN" in server.prompt("messages", messages=result("SEEN")[1:])


@pytest.mark.parametrize("arguments", ['{"a": "CUT', '["CUT"]', '"CUT"'])
def test_an_earlier_call_whose_arguments_are_no_object_is_taken(server, arguments):
    function = {"name": "look", "arguments": arguments}
    asked = {"role": "assistant", "tool_calls": [{"id": "1", "function": function}]}
    assert "<function=look>" in server.prompt("chat", messages=[QUESTION, asked, QUESTION])
    item = {"type": "function_call", "call_id": "1", **function}
    assert "<function=look>" in server.prompt("responses", input=[QUESTION, item, QUESTION])


@every_api
def test_half_an_emoji_is_taken(server, api):
    messages = [{"role": "user", "content": "cut \ud83d, whole \U0001f600"}]
    assert "cut \ufffd, whole \U0001f600" in server.prompt(api, **turns(api, messages))


@pytest.mark.parametrize(("api", "name"), [("chat", "stop"), ("messages", "stop_sequences")])
def test_the_fifth_stop_string_stops(server, api, name):
    server.say("\n</think>\n\none two five six")
    assert server.ask(api, **{name: ["a", "b", "c", "d", " five"]}).answer == "one two"


@every_api
def test_a_limit_beyond_the_context_is_cut_to_it(server, api):
    assert server.ask(api, stream=True, most=128_000).answer == "Yes."


@pytest.mark.parametrize("words", [1, 20_000])
def test_input_tokens_are_counted(server, words):
    items = [{"role": "user", "content": "x" * words}, *with_an_image("responses", IMAGE)["input"]]
    fields = {"input": items, "tools": [{"type": "function", **FUNCTION}]}
    count = server.post("/v1/responses/input_tokens", model=MODEL, **fields)["input_tokens"]
    items[0]["content"] = "x"
    assert count == server.submit("responses", **fields).json()["usage"]["input_tokens"] + words - 1


@every_api
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("length", [17_000, 400_000])
def test_a_prompt_beyond_the_context_gets_the_error_that_agents_know(server, api, stream, length):
    messages = [{"role": "user", "content": "x" * length}]
    answer = server.submit(api, stream=stream, **turns(api, messages))
    error = answer.json()["error"]
    assert answer.status_code == 400 and error["message"].startswith("prompt is too long")
    assert api == "messages" or error["code"] == "context_length_exceeded"


@every_api
@pytest.mark.parametrize(
    ("message", "field"),
    [
        ({"content": "x" * 9999}, "[1].role"),
        ({"role": "user", "content": 5}, "[1].content"),
        ({"role": "user", "content": [{"type": "text", "text": 5}]}, "[1].content[0].text"),
        (7, "[1]"),
    ],
)
def test_a_malformed_message_is_named(server, api, message, field):
    answer = server.submit(api, **turns(api, [QUESTION, message]))
    assert answer.status_code == 400 and len(answer.text) < 300
    assert field + ":" in answer.json()["error"]["message"]


OUT_OF_RANGE = [
    *({"top_k": k} for k in (2**70, 2**31, -5, "many")),
    *({"temperature": t} for t in (-1, 1e300, "nan", [1])),
    *({"top_p": p} for p in (2, 1e-60)),
]
ONLY_IN_A_CHAT = [
    *({"seed": 2**64}, {"n": 10**6}, {"min_tokens": 2**40}, {"priority": 2**70}),
    *({"max_tokens": 2**70}, {"repetition_penalty": 1e-40}, {"prompt_logprobs": 10**6}),
    *({"stop_token_ids": [10**8]}, {"allowed_token_ids": [1] * 1025}),
    {"logit_bias": {"5": float("nan")}},
    {"logit_bias": dict.fromkeys(range(-1, 1024), 1)},
    {"stop_token_ids": list(range(128)), "min_tokens": 1},
    {"stop": ["a"] * 257},
]


@pytest.mark.parametrize(
    ("api", "fields"),
    [(api, f) for api in PATHS for f in OUT_OF_RANGE + ONLY_IN_A_CHAT * (api == "chat")],
    ids=lambda value: str(value)[:30],
)
def test_a_setting_out_of_range_is_named_before_any_stream(server, api, fields):
    for stream in (False, True):
        answer = server.submit(api, stream=stream, **fields)
        assert answer.status_code == 400 and len(answer.text) < 600
        assert next(iter(fields)) in answer.text


@every_api
@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff\xfe{", b'{"a":' + b"[" * 99_999])
def test_a_body_that_is_no_json_object_is_a_400(server, api, body):
    answer = server.web.post(PATHS[api], content=body, headers={"content-type": "application/json"})
    assert answer.status_code == 400 and len(answer.text) < 300
