"""Requests drawn from the server's own OpenAPI schema, some of them damaged, never get a 500."""

import json
import random

import pytest

from tests.support.apis import PATHS, QUESTIONS
from tests.support.examples import IMAGE
from tests.support.scripted import MODEL, call, reply

ROUTES = {
    **{path: QUESTIONS[api] for api, path in PATHS.items()},
    PATHS["chat"]: QUESTIONS["chat"] | {"max_tokens": 8},  # or a beam search fills the context
    "/v1/responses/input_tokens": QUESTIONS["responses"],
    "/v1/messages/count_tokens": QUESTIONS["messages"],
    "/v1/completions": {"prompt": "How warm?"},
}
# None names a host, so nothing is fetched.
TEXTS = ["", "a", "a", "a", "{}", "[", "{{ a", "\0", "\ud83d", "长城", "<|image_pad|>", "1", IMAGE]
INTEGERS = [0, 1, 1, 2, 7, -1, -2, 1024, 2**31, 2**63, -(2**70)]
NUMBERS = [0, 0.5, 1, -1.5, 1e-45, 1e308, float("nan"), float("inf")]
ANYTHING = [None, True, *TEXTS[:9], *INTEGERS, [], [None], [[]], ["a"], {}, {"a": {}}, {"type": 1}]
HEADERS = {"content-type": "application/json", "connection": "close"}  # as a 500 would
_DEEPEST = 8


def drawn(schema, named, chance, depth=0):
    def draw(part):
        return drawn(part, named, chance, depth + 1)

    if "$ref" in schema:
        return drawn(named[schema["$ref"].rpartition("/")[2]], named, chance, depth)
    if chance.random() < 0.04 or depth > _DEEPEST:
        return chance.choice(ANYTHING)
    if branches := schema.get("anyOf") or schema.get("oneOf"):
        given = [branch for branch in branches if branch.get("type") != "null"]
        return drawn(chance.choice(given or branches), named, chance, depth)
    if choices := [schema["const"]] if "const" in schema else schema.get("enum"):
        return chance.choice(choices)
    if schema.get("type") == "array":
        return [draw(schema.get("items", {})) for _ in range(chance.choice([0, 1, 1, 2]))]
    if fields := schema.get("properties"):
        kept = [n for n in fields if n in schema.get("required", ()) or chance.random() < 0.5]
        return {name: draw(fields[name]) for name in kept}
    if schema.get("type") == "object":
        values = schema.get("additionalProperties")
        return {chance.choice(TEXTS[:-1]): draw(values if isinstance(values, dict) else {})}
    pools = {"string": TEXTS, "integer": INTEGERS, "number": NUMBERS, "boolean": [True, False]}
    return chance.choice(pools.get(schema.get("type"), ANYTHING))


def requests(path, document, count, is_thorough):
    """Good ones with a few fields changed, so that they get past the first check."""
    named = document["components"]["schemas"]
    body = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
    fields = named[body["$ref"].rpartition("/")[2]]["properties"]
    rich = [name for name in ("messages", "input", "tools", "system") if name in fields]
    good = {"model": MODEL} | ROUTES[path]
    for seed in range(count):
        chance = random.Random(f"{path} {seed}")
        names = chance.choices([*fields, *rich * (len(fields) // 8)], k=chance.randint(1, 3))
        changed = {name: drawn(fields[name], named, chance) for name in names}
        yield good | {"stream": chance.random() < 0.3} | changed
    for value in (5, "a", [5], [{}], {"a": 5}, {"type": [5]}) if is_thorough else ():
        yield from (good | {name: value} for name in fields)


@pytest.mark.parametrize("path", ROUTES)
def test_no_request_gets_a_500(server, path, request):
    document, faults, answered = server.web.get("/openapi.json").json(), {}, 0
    server.say(reply("Hm.", "So:", call("a", a=1)), step_tokens=99)
    is_full = request.config.getoption("--full")
    count = 1000 if is_full else 60
    for body in map(json.dumps, requests(path, document, count, is_full)):
        answer = server.web.post(path, content=body, headers=HEADERS)
        answered += answer.is_success
        is_broken = any(sign in answer.text for sign in ('"code":500', "server_error", "api_error"))
        if answer.is_server_error or is_broken or (answer.is_error and len(answer.text) > 2000):
            faults.setdefault(answer.text[-200:], body[:600])
    assert not faults, json.dumps(faults, indent=1)
    assert answered > count / 10 and server.ask("chat").answer.startswith("So:")
