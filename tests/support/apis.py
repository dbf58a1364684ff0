"""The three APIs behind one question and one form of answer, through their makers' packages."""

import functools
import json
from typing import NamedTuple

import anthropic
import openai

PATHS = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}
QUESTION = {"role": "user", "content": "How warm is it?"}
QUESTIONS = {
    "chat": {"messages": [QUESTION]},
    "responses": {"input": [QUESTION]},
    "messages": {"messages": [QUESTION], "max_tokens": 2000},
}


class Answer(NamedTuple):
    thought: str
    answer: str
    calls: list  # of a name and its arguments
    is_cut: bool
    cached: int


@functools.cache
def _clients(url):
    options = {"api_key": "made-up", "max_retries": 0}
    return (
        openai.OpenAI(
            base_url=f"{url}/v1", http_client=openai.DefaultHttpxClient(trust_env=False), **options
        ),
        anthropic.Anthropic(
            base_url=url, http_client=anthropic.DefaultHttpxClient(trust_env=False), **options
        ),
    )


def _chat(url, tools, stream, most, request):
    functions = [{"name": name, "parameters": schema} for name, schema in tools.items()]
    request |= {"tools": [{"type": "function", "function": each} for each in functions]}
    create = functools.partial(_clients(url)[0].chat.completions.create, max_tokens=most, **request)
    if stream:
        *chunks, last = create(stream=True, stream_options={"include_usage": True})
        parts, choice = [chunk.choices[0].delta for chunk in chunks], chunks[-1].choices[0]
    else:
        (choice,) = (last := create()).choices
        parts = [choice.message]
    calls = [call.function for part in parts for call in part.tool_calls or []]
    return Answer(
        "".join(getattr(part, "reasoning", None) or "" for part in parts),
        "".join(part.content or "" for part in parts),
        [(call.name, json.loads(call.arguments)) for call in calls],
        choice.finish_reason == "length",
        last.usage.prompt_tokens_details.cached_tokens,
    )


def _responses(url, tools, stream, most, request):
    functions = [{"type": "function", "name": n, "parameters": s} for n, s in tools.items()]
    request |= {"tools": functions, "max_output_tokens": most}
    if stream:
        with _clients(url)[0].responses.stream(**request) as events:
            events = list(events)
        response = events[-1].response
        texts = [e.delta for e in events if e.type == "response.output_text.delta"]
        assert "".join(texts) == response.output_text
    else:
        response = _clients(url)[0].responses.create(**request)
    items = response.output
    return Answer(
        "".join(part.text for item in items if item.type == "reasoning" for part in item.content),
        response.output_text,
        [(i.name, json.loads(i.arguments)) for i in items if i.type == "function_call"],
        response.status == "incomplete",
        response.usage.input_tokens_details.cached_tokens,
    )


def _messages(url, tools, stream, most, request):
    request |= {"tools": [{"name": n, "input_schema": s} for n, s in tools.items()]}
    request["max_tokens"] = most
    if stream:
        with _clients(url)[1].messages.stream(**request) as events:
            message = events.get_final_message()
    else:
        message = _clients(url)[1].messages.create(**request)
    blocks = message.content
    return Answer(
        "".join(block.thinking for block in blocks if block.type == "thinking"),
        "".join(block.text for block in blocks if block.type == "text"),
        [(block.name, block.input) for block in blocks if block.type == "tool_use"],
        message.stop_reason == "max_tokens",
        message.usage.cache_read_input_tokens,
    )


def ask(url, model, api, tools, stream=False, most=2000, **fields):
    speak = {"chat": _chat, "responses": _responses, "messages": _messages}[api]
    return speak(url, tools, stream, most, {"model": model} | QUESTIONS[api] | fields)


def with_an_image(api, url):
    """The fields of a request whose last turn is a tool's result with this image."""
    function = {"name": "look", "arguments": "{}"}
    if api == "responses":
        image = {"type": "input_image", "image_url": url}
        result = {"type": "function_call_output", "call_id": "1", "output": [image]}
        return {"input": [QUESTION, {"type": "function_call", "call_id": "1", **function}, result]}
    if api == "chat":
        asked = {"tool_calls": [{"id": "1", "type": "function", "function": function}]}
        image = {"type": "image_url", "image_url": {"url": url}}
        result = {"role": "tool", "tool_call_id": "1", "content": [image]}
    else:
        asked = {"content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]}
        image = {"type": "image", "source": {"type": "url", "url": url}}
        block = {"type": "tool_result", "tool_use_id": "1", "content": [image]}
        result = {"role": "user", "content": [block]}
    return {"messages": [QUESTION, {"role": "assistant", **asked}, result]}
