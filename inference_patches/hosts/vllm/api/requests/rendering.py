"""The hooks around the chat template, where all three APIs meet."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from vllm.entrypoints.anthropic.serving import AnthropicServingMessages
from vllm.exceptions import VLLMValidationError
from vllm.renderers import hf
from vllm.renderers.online_renderer import OnlineRenderer

from inference_patches.hosts.vllm import patching
from inference_patches.hosts.vllm.api.errors import ContextExceeded
from inference_patches.hosts.vllm.api.requests import conversation, media


def _with_lists(message: Any) -> Any:
    """Pydantic leaves some content as an iterator, which can be read only once."""
    content = message.get("content")
    if isinstance(content, str) or not isinstance(content, Iterable):
        return message
    return {**message, "content": list(content)}


async def _normalizing(render: Any, renderer: Any, messages: Any, params: Any) -> Any:
    """Until vLLM fits a conversation to its template and its model."""
    settings = params.chat_template_kwargs
    text = hf.resolve_chat_template(
        renderer.get_tokenizer(),
        params.chat_template,
        settings.get("tools"),
        model_config=renderer.model_config,
    )
    if text is not None and all(isinstance(m, dict) for m in messages):  # else vLLM explains it
        template = conversation.probe(text)
        messages = await media.load(list(map(_with_lists, messages)), renderer, params)
        messages = template.fit_messages(messages)
        params = dataclasses.replace(params, chat_template_kwargs=template.fit_effort(settings))
    return await render(renderer, messages, params)


async def _within_the_context(
    render: Any, renderer: Any, request: Any, *args: Any, **kwargs: Any
) -> Any:
    """Agents shorten their history only at their own API's error. Until vLLM sends that."""
    context = renderer.model_config.max_model_len
    limits = kwargs.get("tok_params") or request.build_tok_params(renderer.model_config)
    if limits.max_total_tokens != context or limits.truncate_prompt_tokens is not None:
        return await render(renderer, request, *args, **kwargs)
    # An agent drops as much as the error says is over, so a prompt that is near is counted whole.
    kwargs["tok_params"] = dataclasses.replace(limits, max_total_tokens=2 * context)
    try:
        rendered = await render(renderer, request, *args, **kwargs)
    except VLLMValidationError as error:
        if error.parameter in ("input_tokens", "input_text"):
            raise ContextExceeded(2 * context, context) from None
        raise
    _, (prompt,) = rendered
    if (length := len(prompt.get("prompt_token_ids") or ())) >= context:
        raise ContextExceeded(length, context)
    return rendered


def _leaving_instructions_in_place(should_merge: Any, serving: Any, renderer: Any) -> bool:
    """At the top, each new one would cost the whole cached prefix. Until vLLM leaves them."""
    return not isinstance(renderer.renderer, hf.HfRenderer) and should_merge(serving, renderer)


def install() -> None:
    media.install()
    patching.wrap(hf.HfRenderer, "render_messages_async")(_normalizing)
    patching.wrap(OnlineRenderer, "preprocess_chat")(_within_the_context)
    wrap = patching.wrap(AnthropicServingMessages, "_should_merge_inline_system")
    wrap(_leaving_instructions_in_place)
