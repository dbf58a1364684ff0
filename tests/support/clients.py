"""What stock clients send, against a server with a key, the script and `with_an_overflow`."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx
import openai
import pytest

from tests.support import served
from tests.support.agent import CITY, THOUGHT
from tests.support.checkpoints import OVERFLOW

ARGUMENTS = [served.COUNT_CACHED]
ENVIRONMENT = {"VLLM_API_KEY": served.KEY}
QUESTION = {"role": "user", "content": "How warm is it?"}
WEATHER = {"name": "get_weather", "parameters": CITY}
PARIS, RESULT = {"city": "Paris"}, "21 degrees"
CHECKS = []


def check(function):
    CHECKS.append(function)
    return function


def prompt_tokens(message):
    """Anthropic's API counts those that were read from the cache, or written to it, apart."""
    usage = message.usage
    cached = usage.cache_read_input_tokens, usage.cache_creation_input_tokens
    return usage.input_tokens + sum(filter(None, cached))


class Clients:
    def __init__(self, server):
        self.server = server
        options = {"api_key": served.KEY, "max_retries": 0}
        self.openai = openai.OpenAI(
            base_url=f"{server.url}/v1",
            http_client=openai.DefaultHttpxClient(trust_env=False),
            **options,
        )
        self.anthropic = anthropic.Anthropic(
            base_url=server.url,
            http_client=anthropic.DefaultHttpxClient(trust_env=False),
            **options,
        )
        self.model = self.openai.models.list().data[-1].id

    def chat(self, messages=(QUESTION,), **request):
        request = {"model": self.model, "temperature": 0, "max_tokens": 32} | request
        return self.openai.chat.completions.create(messages=list(messages), **request)

    def respond(self, items=(QUESTION,), **request):
        request = {"model": self.model, "temperature": 0, "max_output_tokens": 32} | request
        return self.openai.responses.create(input=list(items), **request)

    def message(self, messages=(QUESTION,), stream=False, **request):
        request = {"model": self.model, "max_tokens": 32, "messages": list(messages)} | request
        request["extra_body"] = {"temperature": 0} | request.get("extra_body", {})
        if not stream:
            return self.anthropic.messages.create(**request)
        with self.anthropic.messages.stream(**request) as events:
            return events.get_final_message()

    def prompt(self, messages=(QUESTION,), **request):
        """As the model gets it."""
        extra = {"return_token_ids": True} | request.pop("extra_body", {})
        tokens = self.chat(messages, max_tokens=1, extra_body=extra, **request).prompt_token_ids
        return self.server.post("/detokenize", tokens=tokens)["prompt"]

    def length(self, messages=(QUESTION,), **request):
        """Of the prompt of a chat. The other APIs tell no more of theirs."""
        return self.chat(messages, max_tokens=1, **request).usage.prompt_tokens

    def post(self, path, content, **headers):
        headers = {"content-type": "application/json"} | headers
        return httpx.post(
            self.server.url + path, content=content, headers=headers, trust_env=False, timeout=120
        )


@check
def each_effort_becomes_the_nearest_that_the_template_has(clients):
    efforts = {"minimal": "low", "low": "low", "medium": "medium"}
    for asked, given in (efforts | dict.fromkeys(("high", "xhigh", "max"), "xhigh")).items():
        assert f"Effort: {given}<" in clients.prompt(reasoning_effort=asked)
    in_kwargs = {"chat_template_kwargs": {"reasoning_effort": "high"}}
    assert "Effort: xhigh<" in clients.prompt(extra_body=in_kwargs)
    lengths = {effort: clients.length(reasoning_effort=effort) for effort in ("low", "high")}
    assert lengths["low"] != lengths["high"]
    for effort, length in lengths.items():
        assert (
            clients.respond(reasoning={"effort": effort}, max_output_tokens=1).usage.input_tokens
            == length
        )
        reply = clients.message(max_tokens=1, output_config={"effort": effort})
        assert prompt_tokens(reply) == length


@check
def the_effort_none_turns_thinking_off(clients):
    assert clients.prompt(reasoning_effort="none").endswith("<think></think>\n")
    chat = clients.chat(reasoning_effort="none", max_tokens=4)
    assert (text := chat.choices[0].message.content)
    response = clients.respond(reasoning={"effort": "none"}, max_output_tokens=4)
    assert (response.output_text, response.usage.input_tokens) == (text, chat.usage.prompt_tokens)
    for stream in (False, True):
        (block,) = clients.message(
            stream=stream, thinking={"type": "disabled"}, max_tokens=4
        ).content
        assert (block.type, block.text) == ("text", text)


@check
def instructions_are_all_in_the_prompt_and_leave_earlier_turns_as_they_were(clients):
    opening = [{"role": "system", "content": "ONE"}, {"role": "developer", "content": "TWO"}]
    answer = {"role": "assistant", "content": "Warm."}
    first = clients.prompt([*opening, QUESTION])
    assert "ONE\n\nTWO" in first
    for role in ("system", "developer"):
        later = [*opening, QUESTION, answer, {"role": role, "content": "THREE"}, QUESTION]
        second = clients.prompt(later)
        assert second.startswith(first) and "THREE" in second
        length = clients.length(later)
        assert clients.respond(later, max_output_tokens=1).usage.input_tokens == length
    inline = [QUESTION, answer, {"role": "system", "content": "THREE"}, QUESTION]
    assert prompt_tokens(clients.message(inline, system="ONE\n\nTWO", max_tokens=1)) == length


@check
def earlier_reasoning_is_in_the_prompt_under_either_name(clients):
    for name in ("reasoning", "reasoning_content"):
        earlier = {"role": "assistant", "content": "Warm.", name: "PONDERED"}
        assert "<think>PONDERED\n</think>" in clients.prompt([QUESTION, earlier, QUESTION])


@check
def each_api_completes_a_tool_round_trip_with_the_same_prompt(clients):
    tools = [{"type": "function", "function": WEATHER}]
    reply = clients.chat(tools=tools)
    (call,) = (turn := reply.choices[0].message).tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", PARIS)
    history = [QUESTION, turn, {"role": "tool", "tool_call_id": call.id, "content": RESULT}]
    prompt = clients.prompt(history, tools=tools)
    assert "".join(THOUGHT) in prompt and "Paris\n</parameter>" in prompt and RESULT in prompt
    growth = clients.length(history, tools=tools) - reply.usage.prompt_tokens

    for stream in (False, True):
        tools = [{"name": "get_weather", "input_schema": CITY}]
        reply = clients.message(tools=tools, stream=stream)
        thought, call = reply.content
        assert (thought.thinking, call.name, call.input) == ("".join(THOUGHT), "get_weather", PARIS)
        result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
        turns = [
            {"role": "assistant", "content": reply.content},
            {"role": "user", "content": [result]},
        ]
        second = clients.message([QUESTION, *turns], tools=tools, stream=stream)
        assert prompt_tokens(second) - prompt_tokens(reply) == growth

        tools = [{"type": "function", **WEATHER}]
        reply = clients.respond(tools=tools, stream=stream)
        reply = list(reply)[-1].response if stream else reply
        thought, call = reply.output
        assert (call.name, json.loads(call.arguments)) == ("get_weather", PARIS)
        result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
        second = clients.respond(
            [QUESTION, thought, call, result], tools=tools, max_output_tokens=1
        )
        assert second.usage.input_tokens - reply.usage.input_tokens == growth


@check
def a_prompt_beyond_the_context_is_a_400_that_says_so(clients):
    long = [{"role": "user", "content": "xq " * 5000}]
    for stream in (False, True):
        with pytest.raises(anthropic.BadRequestError, match="context length"):
            clients.message(long, stream)


@check
def numbers_that_are_not_finite_are_a_400(clients):
    messages = f'"model": "{clients.model}", "max_tokens": 1, "messages": [{json.dumps(QUESTION)}]'
    key = {"x-api-key": served.KEY}
    for setting in ('"temperature": NaN', '"temperature": 1e999', '"temperature": "nan"'):
        for path in ("/v1/chat/completions", "/v1/messages"):
            assert clients.post(path, f"{{{messages}, {setting}}}", **key).status_code == 400
    for setting in ('"repetition_penalty": NaN', '"logit_bias": {"5": NaN}', '"min_p": NaN'):
        reply = clients.post("/v1/chat/completions", f"{{{messages}, {setting}}}", **key)
        assert reply.status_code == 400, setting


@check
def the_longest_lists_of_tokens_leave_the_engine_running(clients):
    served.assert_takes_the_longest_lists(clients.server)


@check
def only_health_version_and_metrics_answer_without_the_key(clients):
    url, body = clients.server.url, json.dumps({"messages": [QUESTION], "max_tokens": 1})
    with httpx.Client(base_url=url, trust_env=False, timeout=120) as web:
        paths = web.get("/openapi.json", headers={"x-api-key": served.KEY}).json()["paths"]
        assert {"/invocations", "/tokenize"} <= set(paths)
        answering = {
            path for path in [*paths, "/metrics", "/docs"] if web.get(path).status_code != 401
        }
        assert answering == {"/health", "/version", "/metrics"}
        asking = {"origin": "http://localhost", "access-control-request-method": "POST"}
        assert web.options("/v1/chat/completions", headers=asking).status_code != 401
    for headers, status in [
        ({}, 401),
        ({"x-api-key": "wrong", "authorization": "Bearer"}, 401),
        ({"x-api-key": served.KEY}, 200),
        ({"authorization": f"bearer {served.KEY}"}, 200),
    ]:
        assert clients.post("/invocations", body, **headers).status_code == status


@check
def an_overflow_is_an_error_with_cause_and_cure_in_each_api(clients):
    asked = [{"role": "user", "content": f"How {OVERFLOW} warm?"}]
    calls = [
        lambda stream: list(clients.chat(asked, stream=stream, temperature=1, top_p=0.9)),
        lambda stream: list(clients.respond(asked, stream=stream)),
        lambda stream: clients.message(asked, stream),
    ]
    for call in calls:
        for stream in (False, True):
            with pytest.raises(
                (openai.APIError, anthropic.APIError), match=r"overflowed FP16.*verify range"
            ):
                call(stream)
    assert "overflowed FP16" in clients.server.log()


@check
def an_overflow_in_decode_ends_that_request_alone(clients):
    (token,) = clients.server.post("/tokenize", prompt=OVERFLOW)["tokens"]

    def complete(**request):
        request = {"prompt": "How warm?", "max_tokens": 24, "temperature": 0} | request
        extra = {"ignore_eos": True, "logit_bias": {token: -100}} | request.pop("extra", {})
        return clients.openai.completions.create(model=clients.model, extra_body=extra, **request)

    alone = complete().choices[0].text
    with ThreadPoolExecutor() as pool:
        beside = pool.submit(complete)
        chunks = complete(stream=True, logprobs=2, extra={"logit_bias": {token: 100}})
        assert next(chunks).choices[0].text == OVERFLOW
        with pytest.raises(openai.APIError, match="overflowed FP16"):
            next(chunks)
        assert beside.result().choices[0].text == alone
    assert complete().choices[0].text == alone


def assert_an_overflow_spoils_no_cached_prefix(clients, length=1500):
    (token,) = clients.server.post("/tokenize", prompt=OVERFLOW)["tokens"]
    prefix = random.Random(2).choices(range(300, 900), k=length)
    request = {"model": clients.model, "max_tokens": 2, "temperature": 0}
    with pytest.raises(openai.InternalServerError, match="overflowed FP16"):
        clients.openai.completions.create(prompt=[*prefix, token, 300], **request)
    usage = clients.openai.completions.create(prompt=[*prefix, 300], **request).usage
    assert not (usage.prompt_tokens_details and usage.prompt_tokens_details.cached_tokens)
