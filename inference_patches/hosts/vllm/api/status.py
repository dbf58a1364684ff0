"""`GET /status`: what the page, `status`, `chat` and `launch` need to know of this server."""

import collections
import contextlib
import time
from typing import Any

from fastapi import Request
from vllm.platforms import current_platform
from vllm.renderers import hf
from vllm.v1.metrics.prometheus import get_prometheus_registry

from inference_patches.hosts.vllm.api.requests import conversation
from inference_patches.plan import speculation
from inference_patches.runtime import inventory

_TOTALS = {
    "running": "num_requests_running",
    "waiting": "num_requests_waiting",
    "finished": "request_generation_tokens_count",
    "finished_tokens": "request_generation_tokens_sum",
    "decode_seconds": "request_decode_time_seconds_sum",
    "generated_tokens": "generation_tokens_total",
    "prompt_tokens": "prompt_tokens_total",
    "cached_tokens": "prompt_tokens_cached_total",
    "rounds": "spec_decode_num_drafts_total",
    "accepted": "spec_decode_num_accepted_tokens_total",
    "cache_use": "kv_cache_usage_perc",
}


def facts(options: Any, vllm_config: Any) -> dict[str, Any]:
    """Those that `Ready.` shows too."""
    drafts = vllm_config.speculative_config
    return {
        "model": min(options.served_model_name or [options.model], key=len),
        "context": vllm_config.model_config.max_model_len,
        "speculation": speculation.describe(vars(drafts) if drafts else {}),
    }


def _efforts(online: Any) -> list[str]:
    """Those that make a difference to the chat template."""
    tokenizer, model = online.renderer.tokenizer, online.model_config
    text = tokenizer and hf.resolve_chat_template(
        tokenizer, online.chat_template, None, model_config=model
    )
    if not text:
        return []
    levels = conversation.probe(text).efforts if "reasoning_effort" in text else ()
    thinking = [level for level in levels if level != "none"]
    return ["none", *thinking] if "enable_thinking" in text else thinking


def _totals(engines: int) -> dict[str, float]:
    sums = collections.defaultdict[str, float](float)
    for family in get_prometheus_registry().collect():
        for sample in family.samples:
            sums[sample.name] += sample.value
    totals = {name: sums[f"vllm:{metric}"] for name, metric in _TOTALS.items()}
    return totals | {"cache_use": totals["cache_use"] / engines}


def _cards(parallel: Any) -> list[dict[str, Any]]:
    """This machine's."""
    if not current_platform.is_cuda():
        return []
    indices = set()
    with contextlib.suppress(IndexError):  # Ray has the other ranks elsewhere
        for rank in range(parallel.local_world_size * parallel.data_parallel_size_local):
            indices.add(current_platform.device_id_to_physical_device_id(rank))
    return inventory.memory_in_use(sorted(indices))


def status(request: Request) -> dict[str, Any]:
    """Not a coroutine, so that a driver that is slow to answer holds up no stream."""
    state = request.app.state
    online, parallel = state.online_renderer, state.vllm_config.parallel_config
    processor = online.renderer.mm_processor
    return facts(state.args, state.vllm_config) | {
        "images": processor.info.allowed_mm_limits.get("image", 0) if processor else 0,
        "efforts": _efforts(online),
        "cards": _cards(parallel),
        "totals": _totals(parallel.data_parallel_size) if state.log_stats else None,
        "clock": time.monotonic(),
    }
