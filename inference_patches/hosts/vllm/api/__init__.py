"""Changes to the API server: stock clients work, nothing is lost, and the defaults are safe.

docs/clients.md and docs/service.md say what a user sees.
"""

import os
import sys

# vLLM's are 4 and 16,384. Each of a request's choices costs the engine a copy of the prompt.
_LIMITS = {"VLLM_MAX_STOP_STRINGS": "256", "VLLM_MAX_N_SEQUENCES": "128"}


def is_this_process() -> bool:
    """Whether it is the API server's. Engines and workers need little of this."""
    return "vllm.entrypoints.launchers.launcher" in sys.modules


def before_imports() -> None:
    """vLLM writes its limits into its schemas as it imports them, before it loads any plugin."""
    for name, value in _LIMITS.items():
        os.environ.setdefault(name, value)


def install() -> None:
    from vllm.reasoning import ReasoningParserManager

    before_imports()
    ReasoningParserManager.register_lazy_module("qwen3", f"{__name__}.replies.reasoner", "Reasoner")
    if not is_this_process():
        return
    from inference_patches.hosts.vllm.api import app, errors, lifetime, streams
    from inference_patches.hosts.vllm.api.replies import parser
    from inference_patches.hosts.vllm.api.requests import rendering, settings

    for part in (app, errors, lifetime, streams, parser, rendering, settings):
        part.install()
