"""Changes to the API server that make stock clients work, in both releases. See docs/clients.md."""

import dataclasses
import math
import sys
from typing import Any

from inference_patches.hosts.vllm import patching
from inference_patches.hosts.vllm.releases import adapter


def is_this_process() -> bool:
    """Whether it is the API server's. Engines and workers need none of this."""
    return adapter().launcher in sys.modules


def is_mended(renderer: Any) -> bool:
    """Whether its prompts come from a Jinja template."""
    from vllm.renderers.hf import HfRenderer

    return isinstance(renderer, HfRenderer)


def _fit_requests_to_the_template() -> None:
    from vllm.renderers import hf

    from inference_patches.hosts.vllm.api import conversation

    @patching.wrap(hf.HfRenderer, "render_messages_async")
    def fitting(render: Any, renderer: Any, messages: Any, params: Any) -> Any:
        settings = params.chat_template_kwargs
        text = hf.resolve_chat_template(
            renderer.get_tokenizer(),
            params.chat_template,
            settings.get("tools"),
            model_config=renderer.model_config,
        )
        if text is not None:  # else vLLM explains it
            template = conversation.probe(text)
            messages = template.fit_messages(messages)
            params = dataclasses.replace(params, chat_template_kwargs=template.fit_effort(settings))
        return render(renderer, messages, params)


def _refuse_numbers_that_are_not_finite() -> None:
    """Every comparison with NaN is false, so it passes vLLM's own limits."""
    from vllm import SamplingParams
    from vllm.exceptions import VLLMValidationError

    def require_finite(name: str, value: object) -> None:
        if isinstance(value, float) and not math.isfinite(value):
            raise VLLMValidationError(f"{name} must be finite, not {value}.", parameter=name)

    @patching.wrap(SamplingParams, "_verify_args")
    def verifying(verify: Any, sampling: Any) -> None:
        for name in sampling.__struct_fields__:
            require_finite(name, getattr(sampling, name))
        verify(sampling)

    @patching.wrap(SamplingParams, "from_optional")
    def before_biases_are_clamped(build: Any, *args: Any, **settings: Any) -> Any:
        for bias in (settings.get("logit_bias") or {}).values():
            require_finite("logit_bias", bias)
        return build(*args, **settings)


def install() -> None:
    if not is_this_process():
        return
    from inference_patches.hosts.vllm.api import failures, key, lifetime

    patching.replace(adapter().key_check(), "AuthenticationMiddleware", key.KeyCheck, __name__)
    _fit_requests_to_the_template()
    _refuse_numbers_that_are_not_finite()
    lifetime.install()
    failures.install()
