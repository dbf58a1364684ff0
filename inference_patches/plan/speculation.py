"""What `--speculation` chooses, as vLLM's --speculative-config. See docs/design/speculation.md."""

import os
import re
from collections.abc import Mapping
from typing import Any

from inference_patches.errors import SetupError

Options = Mapping[str, Any]  # of `vllm serve`
Config = dict[str, Any]  # empty: off

DEFAULT = "mtp"
HEAD_FORMAT = "nvfp4"  # of the copy of the head from which drafts are taken
_MTP_DRAFTS, _DFLASH2_DRAFTS, _MOST_DRAFTS = 3, 7, 15
_DFLASH2 = "incoai/Qwen3.8-27B-DFlash2"
# Up to here a V100's linears wait for their weights, so a further row costs next to nothing.
_CHEAP_ROWS = 32
_SCHEDULE = "num_speculative_tokens_per_batch_size"
_VLLMS_OPTIONS = ("speculative_config", "spec_method", "spec_model", "spec_tokens")


def is_left_to_us(given: Options) -> bool:
    return not given.keys() & set(_VLLMS_OPTIONS)


def words_to_turn_off(given: Options) -> list[str]:
    """For the end of a line of `serve` that gives these options."""
    if is_left_to_us(given):
        return ["--speculation=off"]
    return [f"--{name.replace('_', '-')}=None" for name in _VLLMS_OPTIONS if name in given]


def read(typed: str) -> Config:
    kind, _, argument = (part.strip() for part in typed.partition(":"))
    kind = kind.lower()
    if kind == "off" and not argument:
        return {}
    if kind == "dflash2":
        model = os.path.expanduser(argument or _DFLASH2)
        return {"method": "dflash", "model": model, "num_speculative_tokens": _DFLASH2_DRAFTS}
    if kind == "mtp" and re.fullmatch(r"\d*", argument):
        if not 1 <= (drafts := int(argument or _MTP_DRAFTS)) <= _MOST_DRAFTS:
            raise SetupError(f"--speculation mtp takes 1 to {_MOST_DRAFTS} drafts, not {drafts}.")
        return {"method": "mtp", "num_speculative_tokens": drafts}
    raise SetupError(
        f"--speculation takes off, mtp, mtp:N, dflash2 or dflash2:MODEL, not {typed!r}."
    )


def _schedule(most_drafts: int) -> list[tuple[int, int, int]]:
    """From how many clients to how many, and their drafts. vLLM carries the last range on."""
    ranges, first = [], 1
    for drafts in (most_drafts, *(fewer for fewer in (3, 1) if fewer < most_drafts)):
        if (last := _CHEAP_ROWS // (1 + drafts)) >= first:
            ranges.append((first, last, drafts))
            first = last + 1
    return [*ranges, (first, first, 0)]


def tuned(config: Config) -> Config:
    """With what makes a round cheap."""
    if not config:
        return config
    return {
        **config,
        _SCHEDULE: _schedule(config["num_speculative_tokens"]),
        "draft_lm_head_quantization": HEAD_FORMAT,
        **({"use_local_argmax_reduction": True} if config["method"] == "mtp" else {}),
    }


def describe(config: Config) -> str:
    if not config:
        return "off"
    method, drafts = config.get("method"), config.get("num_speculative_tokens")
    name = {"mtp": "MTP", "dflash": "DFlash2"}.get(str(method), method or "a draft model")
    fewer = ", and fewer as clients grow" * bool(config.get(_SCHEDULE))
    return f"{name} with {drafts} draft{'s' * (drafts != 1)}{fewer}" if drafts else str(name)
