"""Brings the message of a request that fails while it runs to the client, in each API."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

from openai.types.responses import ResponseFailedEvent
from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses
from vllm.v1.engine.async_llm import AsyncLLM

from inference_patches.hosts.vllm import patching
from inference_patches.hosts.vllm.engine import overflow
from inference_patches.hosts.vllm.releases import adapter

GenerationError: Any = adapter().generation_error()


async def _raising_at_overflow(generate: Any, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
    """vLLM would say "Internal server error"."""
    async with contextlib.aclosing(generate(*args, **kwargs)) as outputs:
        async for output in outputs:
            if any(choice.stop_reason == overflow.MESSAGE for choice in output.outputs):
                raise GenerationError(overflow.MESSAGE)
            yield output


def _raise_again(_: Any, serving: Any, error: Exception) -> None:
    raise error


async def _ending_in_a_failed_response(
    stream: Any, *args: Any, **kwargs: Any
) -> AsyncIterator[Any]:
    """vLLM would break the connection, since its error is no event of this API."""
    response, number = None, 0
    try:
        async with contextlib.aclosing(stream(*args, **kwargs)) as events:
            async for event in events:
                response, number = getattr(event, "response", response), number + 1
                yield event
    except GenerationError as error:
        cause = {"code": "server_error", "message": str(error)}
        yield ResponseFailedEvent.model_construct(
            type="response.failed",
            sequence_number=number,
            response=(response.model_dump(by_alias=True) if response else {})
            | {"status": "failed", "error": cause},
            error=cause,  # at which the openai package raises
        )


def install() -> None:
    patching.wrap(AsyncLLM, "generate")(_raising_at_overflow)
    responses = OpenAIServingResponses
    patching.wrap(responses, "_convert_generation_error_to_streaming_response")(_raise_again)
    patching.wrap(responses, "responses_stream_generator")(_ending_in_a_failed_response)
