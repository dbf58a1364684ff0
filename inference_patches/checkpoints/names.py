"""Module names, and the many ways in which quantisation configs spell them."""

import fnmatch
import re
from collections.abc import Iterable
from typing import Any

from inference_patches.errors import CheckpointError

# The layers that vLLM runs as one, with the checkpoint's modules in them.
FUSED = {
    "qkv_proj": ["q_proj", "k_proj", "v_proj"],
    "gate_up_proj": ["gate_proj", "up_proj"],
    "in_proj_qkvz": ["in_proj_qkv", "in_proj_z"],
    "in_proj_ba": ["in_proj_b", "in_proj_a"],
}
_FUSED_INTO = {part: fused for fused, parts in FUSED.items() for part in parts}
_ROOTS = ("model.language_model.", "language_model.model.", "language_model.", "model.", "")
_MATCH_SECONDS = 2


def bare(module: str) -> str:
    """Without the root, which transformers and vLLM spell differently."""
    return re.sub(r"^(model\.|language_model\.)*", "", module)


def as_qwen_publishes(tensor: str, has_tower: bool) -> str:
    if is_draft(tensor) or bare(tensor).startswith("lm_head."):
        return bare(tensor)
    is_nested = has_tower and not is_vision(tensor)
    return ("model.language_model." if is_nested else "model.") + bare(tensor)


def fused(module: str) -> str:
    parent, dot, leaf = module.rpartition(".")
    return parent + dot + _FUSED_INTO.get(leaf, leaf)


def is_vision(module: str) -> bool:
    return bare(module).startswith(("visual.", "vision_", "multi_modal_projector."))


def is_draft(module: str) -> bool:
    return bare(module).startswith("mtp.")


def with_draft_from_zero(module: str, layers: int) -> str:
    """vLLM may number a draft's layers on from the model's `layers`. Checkpoints never do."""
    found = re.fullmatch(r"(.*\bmtp\.layers\.)(\d+)(.*)", module)
    if not found or int(found[2]) < layers:
        return module
    return f"{found[1]}{int(found[2]) - layers}{found[3]}"


class Patterns:
    """Names of modules, last words of names, globs and `re:` expressions."""

    def __init__(self, patterns: Iterable[str], parents: bool = True) -> None:
        """With `parents`, a module's name also stands for all that are inside it."""
        self._parents = parents
        self._names: set[str] = set()
        self._globs: list[str] = []
        self._expressions: list[Any] = []
        for pattern in patterns:
            if pattern.startswith("re:"):
                self._expressions.append(_compile(pattern.removeprefix("re:")))
            elif "*" in pattern or "?" in pattern:
                self._globs.append(pattern)
            else:
                self._names.add(bare(pattern))

    def match(self, module: str) -> bool:
        names = {bare(module), bare(fused(module))}
        for words in (name.split(".") for name in names):
            counts = range(1 if self._parents else len(words), len(words) + 1)
            spelt = (*(words[:count] for count in counts), words[-1:], words[-2:])
            if self._names & set(map(".".join, spelt)):
                return True
        roots = ("model.", "") if is_vision(module) else _ROOTS
        spellings = [root + name for root in roots for name in names]
        # An expression that says what a name lacks would match a spelling that we made up.
        return any(fnmatch.filter(spellings, glob) for glob in self._globs) or any(
            _matches(expression, spelling)
            for expression in self._expressions
            for spelling in ([module] if "(?!" in expression.pattern else spellings)
        )


def _compile(pattern: str) -> Any:
    import regex  # comes with vLLM, which matches with it too

    try:
        return regex.compile(pattern)
    except regex.error as error:
        raise ValueError(f"re:{pattern}: {error}") from error


def _matches(expression: Any, name: str) -> bool:
    try:
        return bool(expression.match(name, timeout=_MATCH_SECONDS))
    except TimeoutError:
        raise CheckpointError(
            f"The entry re:{expression.pattern} of quantization_config does not finish matching "
            f"{name}. Write it without nested repetition."
        ) from None
