"""Keeps a stream alive while the model is silent, and ends one that fails in the cause."""

import contextlib
import itertools
from collections.abc import AsyncIterator
from typing import Any

from openai.types.responses import ResponseFailedEvent
from vllm import SamplingParams
from vllm.entrypoints.anthropic.serving import AnthropicServingMessages, wrap_data_with_event
from vllm.entrypoints.openai.responses.protocol import ResponseInProgressEvent
from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses
from vllm.entrypoints.serve.exception_handling.error_response import create_error_response
from vllm.entrypoints.serve.utils.sse_keep_alive import SSE_KEEP_ALIVE_COMMENT, with_sse_keep_alive
from vllm.exceptions import GenerationError, VLLMError
from vllm.v1.engine.async_llm import AsyncLLM

from inference_patches.hosts.vllm import patching
from inference_patches.hosts.vllm.engine import overflow

_PING = wrap_data_with_event('{"type": "ping"}', "ping")
_keep_alive_seconds = 5.0


def keep_alive(options: Any) -> None:
    """vLLM sends comments in its chat streams, if it is given an interval."""
    global _keep_alive_seconds
    options.sse_keep_alive_interval = options.sse_keep_alive_interval or _keep_alive_seconds
    _keep_alive_seconds = options.sse_keep_alive_interval


async def _raising_at_overflow(stream: Any) -> AsyncIterator[Any]:
    async with contextlib.aclosing(stream) as outputs:
        async for output in outputs:
            if any(choice.stop_reason == overflow.MESSAGE for choice in output.outputs):
                raise GenerationError(overflow.MESSAGE)
            yield output


def _generating(generate: Any, engine: Any, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
    """vLLM checks settings once its stream has said 200, and calls an overflow "Internal error".

    Until vLLM checks them first, and passes on the reason for which a request failed.
    """
    if isinstance(
        sampling := args[1] if args[1:] else kwargs.get("sampling_params"), SamplingParams
    ):
        sampling.verify(engine.model_config, engine.vllm_config.speculative_config, None, None)
    return _raising_at_overflow(generate(engine, *args, **kwargs))


async def _with_pings(convert: Any, serving: Any, chunks: Any) -> AsyncIterator[str]:
    """Until vLLM keeps Anthropic's streams alive."""
    # This API reports no reasoning tokens, and to count them vLLM copies all tokens at each step.
    serving._include_reasoning_tokens_details = False
    stream = with_sse_keep_alive(convert(serving, chunks), _keep_alive_seconds)
    async with contextlib.aclosing(stream) as events:
        async for event in events:
            yield _PING if event is SSE_KEEP_ALIVE_COMMENT else event


def _raise_again(_: Any, serving: Any, error: Exception) -> None:
    """Until vLLM's error is an event of the responses API."""
    raise error


def _failed(response: Any, error: Exception, number: int) -> Any:
    described = create_error_response(error).error
    code = "server_error" if described.code >= 500 else "invalid_prompt"
    cause = {"code": code, "message": described.message}
    fields = response.model_dump(by_alias=True) if response else {}
    return ResponseFailedEvent.model_construct(
        type="response.failed",
        sequence_number=number,
        response=fields | {"status": "failed", "error": cause},
        error=cause,  # at which the openai package raises
    )


async def _with_progress(respond: Any, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
    """Codex's timer goes by events, not comments. At an error vLLM would break the connection.

    Until vLLM keeps these streams alive, and ends them in `response.failed`.
    """
    response, numbers = None, itertools.count()
    stream = with_sse_keep_alive(respond(*args, **kwargs), _keep_alive_seconds)
    try:
        async with contextlib.aclosing(stream) as events:
            async for event in events:
                if event is SSE_KEEP_ALIVE_COMMENT:
                    event = ResponseInProgressEvent.model_construct(
                        type="response.in_progress", response=response
                    )
                response = getattr(event, "response", response)
                event.sequence_number = next(numbers)
                yield event
    except (VLLMError, ValueError) as error:
        yield _failed(response, error, next(numbers))


def install() -> None:
    patching.wrap(AsyncLLM, "generate")(_generating)
    patching.wrap(AnthropicServingMessages, "message_stream_converter")(_with_pings)
    responses = OpenAIServingResponses
    patching.wrap(responses, "_convert_generation_error_to_streaming_response")(_raise_again)
    patching.wrap(responses, "responses_stream_generator")(_with_progress)
