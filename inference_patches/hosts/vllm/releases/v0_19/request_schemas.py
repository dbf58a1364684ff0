"""Lets vLLM 0.19 read what today's clients send, as 0.35 does, so that the same mends apply."""

import contextlib
import contextvars
import json
from collections.abc import AsyncIterator
from typing import Any, Literal

from vllm.entrypoints.anthropic import protocol as anthropic
from vllm.entrypoints.anthropic.serving import AnthropicServingMessages
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.engine.protocol import GenerationError
from vllm.entrypoints.openai.responses import utils as responses
from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses
from vllm.reasoning.qwen3_reasoning_parser import Qwen3ReasoningParser

from inference_patches.hosts.vllm import patching
from inference_patches.hosts.vllm.api.requests.conversation import EFFORTS

_is_thinking_off = contextvars.ContextVar("is_thinking_off", default=False)


def _widen(schema: Any, field: str, annotation: Any) -> None:
    """Before the routes are made, which take a copy."""
    schema.model_fields[field].annotation = annotation
    schema.model_rebuild(force=True)


def _know_every_effort() -> None:
    _widen(ChatCompletionRequest, "reasoning_effort", Literal[EFFORTS] | None)

    # This release's parser would take the whole answer for thought.
    @patching.wrap(Qwen3ReasoningParser, "__init__")
    def knowing(build: Any, parser: Any, *args: Any, **kwargs: Any) -> None:
        build(parser, *args, **kwargs)
        if "enable_thinking" not in (kwargs.get("chat_template_kwargs") or {}):
            parser.thinking_enabled = not _is_thinking_off.get()

    @patching.wrap(AnthropicServingMessages.__base__, "create_chat_completion")
    def noting_a_chats(create: Any, serving: Any, request: Any, *args: Any) -> Any:
        _is_thinking_off.set(request.reasoning_effort == "none")
        return create(serving, request, *args)

    @patching.wrap(OpenAIServingResponses, "create_responses")
    def noting_a_responses(create: Any, serving: Any, request: Any, *args: Any) -> Any:
        _is_thinking_off.set(getattr(request.reasoning, "effort", None) == "none")
        return create(serving, request, *args)


def _anthropic_effort(request: Any) -> Any:
    thinking, output = (request.model_extra.get(key) for key in ("thinking", "output_config"))
    if isinstance(thinking, dict) and thinking.get("type") == "disabled":
        return "none"
    return output.get("effort") if isinstance(output, dict) else None


def _as_anthropic_events(convert: Any, serving: Any, chunks: Any, *args: Any, **kwargs: Any) -> Any:
    """vLLM would take an error for a malformed chunk. Of an exception it makes an error event."""

    async def until_an_error() -> AsyncIterator[str]:
        async with contextlib.aclosing(chunks):
            async for chunk in chunks:
                if chunk.startswith('data: {"error"'):
                    raise GenerationError(
                        json.loads(chunk.removeprefix("data: "))["error"]["message"]
                    )
                yield chunk

    return convert(serving, until_an_error(), *args, **kwargs)


def _know_more_of_anthropic() -> None:
    _widen(anthropic.AnthropicMessage, "role", Literal["user", "assistant", "system"])
    for schema in (anthropic.AnthropicMessagesRequest, anthropic.AnthropicCountTokensRequest):
        schema.model_config["extra"] = "allow"
        schema.model_rebuild(force=True)

    @patching.wrap(AnthropicServingMessages, "_convert_anthropic_to_openai_request")
    def with_its_effort(convert: Any, serving: Any, request: Any) -> Any:
        converted = convert(serving, request)
        converted.reasoning_effort = _anthropic_effort(request)
        return converted

    async def blaming_the_request(handle: Any, serving: Any, *args: Any) -> Any:
        try:
            return await handle(serving, *args)
        except ValueError as error:  # such as a prompt beyond the context, which would be a 500
            return serving.create_error_response(error)

    for handler in ("create_messages", "count_tokens"):
        patching.wrap(AnthropicServingMessages, handler)(blaming_the_request)
    patching.wrap(AnthropicServingMessages, "message_stream_converter")(_as_anthropic_events)


def _as_message(item: Any) -> Any:
    """Codex sends earlier output with fewer fields than its type has, which leaves it a dict."""
    if isinstance(item, dict) and item.get("type") == "reasoning":
        parts = item.get("content") or item.get("summary") or []
        return {"role": "assistant", "reasoning": "".join(part["text"] for part in parts)}
    return item


def _keep_a_turn_together() -> None:
    """Its thought, its text and each of its calls would be turns of their own."""

    @patching.wrap(responses, "construct_chat_messages_with_tool_call")
    def joining(construct: Any, items: Any) -> Any:
        turns: list[Any] = []
        for message in map(_as_message, construct(items)):
            last = turns[-1] if turns else {}
            is_assistants = last.get("role") == message.get("role") == "assistant"
            is_next_part = message.get("tool_calls") or not (
                message.get("reasoning") or last.get("content") or last.get("tool_calls")
            )
            if (
                is_assistants
                and is_next_part
                and not (message.get("content") and last.get("content"))
            ):
                calls = [*last.get("tool_calls", ()), *message.get("tool_calls", ())]
                turns[-1] = {**last, **message, "tool_calls": calls}
            else:
                turns.append(message)
        return turns


def install() -> None:
    _know_every_effort()
    _know_more_of_anthropic()
    _keep_a_turn_together()
