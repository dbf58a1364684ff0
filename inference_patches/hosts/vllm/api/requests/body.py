"""Normalizes a request's JSON in place, between FastAPI's reading and its checking of it."""

import json
import re
from collections.abc import Callable
from typing import Any

from starlette.requests import HTTPConnection, Request

from inference_patches.hosts.vllm.api.errors import ContextExceeded
from inference_patches.hosts.vllm.api.requests import chat, messages, responses, settings
from inference_patches.hosts.vllm.api.requests.fields import Malformed, Node

_APIS: dict[str, Callable[[Node], None]] = {
    "/v1/chat/completions": chat.normalize,
    "/v1/responses": responses.normalize,
    "/v1/responses/input_tokens": responses.normalize,
    "/v1/messages": messages.normalize,
    "/v1/messages/count_tokens": messages.normalize,
}
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
_LEAST_TOKENS_OF_A_MESSAGE = 2


def _with_whole_characters(value: Any) -> Any:
    """JavaScript cuts long output between the halves of an emoji, which no tokenizer takes."""
    halves = json.dumps(value, ensure_ascii=False).encode("utf-16", "surrogatepass")
    return json.loads(halves.decode("utf-16", "replace"))


def _normalize(fields: dict[str, Any], raw: bytes, path: str, context: int) -> None:
    if _SURROGATE.search(raw):
        whole = _with_whole_characters(fields)
        fields.clear()
        fields.update(whole)
    body = Node(fields)
    settings.normalize(body, context)
    if api := _APIS.get(path):
        turns = fields.get("input" if api is responses.normalize else "messages")
        # Checking a million messages would hold up every other client.
        if isinstance(turns, list) and (least := _LEAST_TOKENS_OF_A_MESSAGE * len(turns)) > context:
            raise ContextExceeded(least, context)
        api(body)


async def normalize(request: HTTPConnection) -> None:
    """A dependency of every route."""
    is_json = request.headers.get("content-type", "").lower().startswith("application/json")
    if not (isinstance(request, Request) and is_json and (raw := await request.body())):
        return
    try:
        if isinstance(fields := await request.json(), dict):  # which FastAPI has kept
            context = request.app.state.vllm_config.model_config.max_model_len
            _normalize(fields, raw, request.scope["route"].path, context)
    except RecursionError:
        raise Malformed("body", "it is nested too deeply.") from None
