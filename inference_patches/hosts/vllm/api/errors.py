"""Short errors that name their cause, in the form that each API's clients read."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import pydantic
from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from vllm.entrypoints.anthropic import api_router as anthropic_routes
from vllm.entrypoints.anthropic.protocol import translate_error_type
from vllm.entrypoints.serve.exception_handling.error_response import create_error_response
from vllm.exceptions import VLLMValidationError

from inference_patches.hosts.vllm import patching
from inference_patches.hosts.vllm.log import logger

_LONGEST = 400
_TAGS = ("type", "role")  # the fields that choose a branch of a union


class ContextExceeded(VLLMValidationError):
    """Claude Code goes by Anthropic's words, opencode by OpenAI's, and Codex by the code."""

    def __init__(self, tokens: int, context: int) -> None:
        super().__init__(
            f"prompt is too long: {tokens} tokens > {min(tokens - 1, context)} maximum. This "
            f"model's maximum context length is {context} tokens, with the reply. Shorten the "
            "history."
        )


def response(
    path: str, status: int, message: str, field: str | None = None, code: str | None = None
) -> JSONResponse:
    if len(message) > _LONGEST:  # it quotes the request
        message = f"{message[: _LONGEST * 3 // 4]} ... {message[-_LONGEST // 4 :]}"
    error: dict[str, Any] = {"type": translate_error_type(status), "message": message}
    if "/v1/messages" in path:
        return JSONResponse({"type": "error", "error": error}, status)
    return JSONResponse({"error": error | {"param": field, "code": code or status}}, status)


def _path(location: Sequence[str | int], body: Any, is_missing: bool) -> list[str]:
    """Pydantic's has the names of its own types among the request's fields."""
    path = []
    for at, step in enumerate(location, 1):
        body = body if isinstance(body, dict | list) else getattr(body, "__dict__", body)
        if isinstance(step, int) and isinstance(body, list) and step < len(body):
            body = body[step]
            path.append(f"[{step}]")
        elif isinstance(body, dict) and (step in body or (is_missing and at == len(location))):
            body = body.get(step)
            path.append(f".{step}")
    return path


def _likeliest(faults: Sequence[Any], body: Any) -> tuple[str, str]:
    """Each branch of a union has a fault. The one meant has the right tag, and gets furthest."""
    if not isinstance(faults[0], Mapping):
        return "Content-Type", str(faults[0])
    wrong = {
        tuple(fault["loc"][:-1])
        for fault in faults
        if fault["type"] in ("literal_error", "missing")
        and fault["loc"]
        and fault["loc"][-1] in _TAGS
    }

    def rank(fault: Any) -> tuple[bool, int]:
        location = tuple(fault["loc"])
        is_meant = not any(location[:length] in wrong for length in range(len(location)))
        is_a_tag = bool(location) and location[-1] in _TAGS
        return is_meant or is_a_tag, len(
            _path(location, body, fault["type"] == "missing")
        ) + is_meant

    fault = max(faults[:1000], key=rank)
    path = "".join(_path(fault["loc"], body, fault["type"] == "missing")).lstrip(".")
    detail = fault.get("ctx", {}).get("error") if fault["type"] == "json_invalid" else None
    return path or "body", f"{fault['msg']}{f': {detail}' if detail else ''}"


def _described(error: Exception, body: Any) -> tuple[str | None, str]:
    """The field, and the message."""
    if isinstance(error, RequestValidationError | pydantic.ValidationError):
        field, fault = _likeliest(error.errors(), body)
        return field, f"{field}: {fault}"
    return getattr(error, "parameter", None), create_error_response(error).error.message


async def _refusing(request: Request, error: Exception) -> Response:
    body = getattr(error, "body", None) or getattr(request, "_json", None)
    field, message = _described(error, body)
    if not isinstance(error, ContextExceeded):
        return response(request.url.path, 400, message, field)
    logger.info("Refused: %s", message)
    code = "context_length_exceeded"
    if request.headers.get("originator", "").startswith("codex") and (body or {}).get("stream"):
        # Codex looks for the code in the stream alone, where OpenAI puts it.
        failed = {"status": "failed", "error": {"code": code, "message": message}}
        event = {"type": "response.failed", "sequence_number": 0, "response": failed}
        text = f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"
        return Response(text, media_type="text/event-stream")
    return response(request.url.path, 400, message, "messages", code)


def add_handlers(app: FastAPI) -> None:
    for kind in (RequestValidationError, pydantic.ValidationError, VLLMValidationError):
        app.add_exception_handler(kind, _refusing)


def _leaving_refusals_to_the_handlers(describe: Any, error: Any) -> Any:
    """Until vLLM's routes for Anthropic's API use the app's handlers."""
    if isinstance(error, pydantic.ValidationError | VLLMValidationError):
        raise error
    return describe(error)


def install() -> None:
    patching.wrap(anthropic_routes, "create_error_response")(_leaving_refusals_to_the_handlers)
