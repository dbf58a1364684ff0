"""Holds a request's settings to what the engine can compute with."""

import dataclasses
import math
from typing import Any

from vllm import SamplingParams

from inference_patches.hosts.vllm import patching
from inference_patches.hosts.vllm.api.requests.fields import Malformed, Node

# These hold the client's own JSON, and reach the engine as text.
_FREE_FORM = frozenset(
    {"messages", "input", "prompt", "system", "tools", "functions", "metadata"}
    | {"response_format", "text", "output_config", "structured_outputs"}
)
_OUTPUT_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_MOST_OUTPUT_TOKENS = 1 << 20  # that a client may ask of any model
_INT32, _INT64 = range(-(2**31), 2**31), range(-(2**63), 2**63)
# Beyond these the sampler's FP32 gives infinite logits, or keeps no token.
_RANGES = {"repetition_penalty": (0.01, 100), "top_p": (1e-30, 1)}
# A longer list overflows a table of the sampler's, which ends the engine. The model's own stop
# tokens share 128 places with the request's.
_LONGEST = {"logit_bias": 1024, "allowed_token_ids": 1024, "stop_token_ids": 112}


def _check_numbers(value: Any, path: str, integers: range) -> None:
    """JSON's numbers have no bounds, and Python's reader also takes NaN."""
    if isinstance(value, dict):
        for name, each in value.items():
            _check_numbers(each, f"{path}.{name[:100]}", integers)
    elif isinstance(value, list):
        for each in value:
            _check_numbers(each, path, integers)
    elif isinstance(value, float) and not math.isfinite(value):
        raise Malformed(path, f"it must be finite, not {value}.")
    elif isinstance(value, int) and value not in integers:
        raise Malformed(path, f"it must be from {integers[0]} to {integers[-1]}.")


def normalize(body: Node, context: int) -> None:
    body.get("structured_outputs", dict)  # which vLLM reads before it checks it
    for name, value in body.value.items():
        if name not in _FREE_FORM:
            _check_numbers(value, name[:100], _INT64)
    # Agents ask for a fixed number, which a small context would refuse on every turn.
    for name in _OUTPUT_LIMITS:
        if isinstance(most := body.value.get(name), int) and most <= _MOST_OUTPUT_TOKENS:
            body.value[name] = min(most, context)


def _verifying(verify: Any, sampling: Any) -> None:
    """Until vLLM bounds every setting. By now a number sent as a string has been read too."""
    for name in sampling.__struct_fields__:
        if isinstance(value := getattr(sampling, name), int | float):
            _check_numbers(value, name, _INT64 if name == "seed" else _INT32)
    if detection := sampling.repetition_detection:
        _check_numbers(dataclasses.asdict(detection), "repetition_detection", _INT32)
    if grammar := sampling.structured_outputs:  # which reaches the engine in MessagePack
        _check_numbers(grammar.json, "schema", range(_INT64[0], 2**64))
    for name, (least, most) in _RANGES.items():
        if not least <= getattr(sampling, name) <= most:
            raise Malformed(name, f"it must be from {least} to {most}.")
    for name, most in _LONGEST.items():
        is_in_a_table = name != "stop_token_ids" or sampling.min_tokens
        if is_in_a_table and len(getattr(sampling, name) or ()) > most:
            raise Malformed(name, f"it may name at most {most} tokens.")
    verify(sampling)


def _before_biases_are_clamped(build: Any, *args: Any, **settings: Any) -> Any:
    """Until vLLM refuses a bias of NaN."""
    _check_numbers(list((settings.get("logit_bias") or {}).values()), "logit_bias", _INT64)
    return build(*args, **settings)


def install() -> None:
    patching.wrap(SamplingParams, "_verify_args")(_verifying)
    patching.wrap(SamplingParams, "from_optional")(_before_biases_are_clamped)
