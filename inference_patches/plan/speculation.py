"""What `--speculation` chooses, as vLLM's --speculative-config. See docs/design/speculation.md."""

import json
import os
import re
from collections.abc import Mapping
from typing import Any

from inference_patches.errors import SetupError
from inference_patches.plan import depth

Options = Mapping[str, Any]  # of `vllm serve`
Config = dict[str, Any]  # empty: off

DEFAULT = "mtp"
SCREEN = "screen"
_HEAD_COPY, _OPTIONS = "draft_lm_head_quantization", "speculator_options"
_DFLASH2_DRAFTS = 7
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


def adaptive(config: Config, drafts: int) -> Config:
    """Up to so many drafts of the drafter's own, and a lookup behind them."""
    most = max(drafts, depth.WIDEST)
    return {**config, "num_speculative_tokens": most, _OPTIONS: {"adaptive": drafts}}


def _our_options(config: Mapping[str, Any]) -> Mapping[str, Any]:
    method = config.get("method")
    given = (config.get(_OPTIONS) or {}) if method in ("mtp", "dflash") else {}
    known = {"adaptive": int, **({"screen": bool} if method == "mtp" else {})}
    is_right = all(type(value) is known.get(name) for name, value in given.items())
    if is_right and (drafts := given.get("adaptive")) is not None:
        is_right = drafts == depth.DEEPEST if method == "mtp" else drafts > 0
        is_right &= config.get("num_speculative_tokens") == max(drafts, depth.WIDEST)
    if not is_right:
        raise SetupError(
            f"{_OPTIONS} must be as `--speculation mtp` or `dflash2` writes it: "
            f"{json.dumps(tuned(read(DEFAULT)))}. Leave it out for a fixed number of drafts."
        )
    return given


def adaptive_drafter(config: Mapping[str, Any]) -> depth.Drafter | None:
    """None if the number of drafts is fixed."""
    if not (drafts := _our_options(config).get("adaptive")):
        return None
    return depth.Drafter(drafts if config["method"] == "dflash" else None)


def smaller_head(config: Mapping[str, Any]) -> str | None:
    """What the drafts read in place of the target's head: SCREEN, or a copy in some format."""
    return SCREEN if _our_options(config).get("screen") else config.get(_HEAD_COPY)


def with_the_targets_head(config: Config) -> Config:
    options = {name: value for name, value in _our_options(config).items() if name != "screen"}
    others = {name: value for name, value in config.items() if name not in (_HEAD_COPY, _OPTIONS)}
    return others | ({_OPTIONS: options} if options else {})


def read(typed: str) -> Config:
    kind, _, argument = (part.strip() for part in typed.partition(":"))
    kind = kind.lower()
    if kind == "off" and not argument:
        return {}
    if kind == "dflash2":
        model = os.path.expanduser(argument or _DFLASH2)
        return adaptive({"method": "dflash", "model": model}, _DFLASH2_DRAFTS)
    if kind == "mtp" and not argument:
        return adaptive({"method": "mtp"}, depth.DEEPEST)
    if kind == "mtp" and re.fullmatch(r"\d+", argument):
        if not 1 <= (drafts := int(argument)) <= depth.WIDEST:
            raise SetupError(f"--speculation mtp takes 1 to {depth.WIDEST} drafts, not {drafts}.")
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
    if not adaptive_drafter(config):
        config = config | {_SCHEDULE: _schedule(config["num_speculative_tokens"])}
    if config["method"] != "mtp":  # a block of drafts shares one pass over the copy
        return config | {_HEAD_COPY: "nvfp4"}
    options = {**_our_options(config), "screen": True}
    return config | {_OPTIONS: options, "use_local_argmax_reduction": True}


def describe(config: Config) -> str:
    if not config:
        return "off"
    method, drafts = config.get("method"), config.get("num_speculative_tokens")
    name = {"mtp": "MTP", "dflash": "DFlash2"}.get(str(method), method or "a draft model")
    if drafter := adaptive_drafter(config):
        own = drafter.block or depth.DEEPEST
        return f"{name} with up to {own} drafts, and {drafts} with a lookup"
    fewer = ", and fewer as clients grow" if config.get(_SCHEDULE) else ""
    return f"{name} with {drafts} draft{'s' * (drafts != 1)}{fewer}" if drafts else str(name)
