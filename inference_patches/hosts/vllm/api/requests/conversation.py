"""Fits a request's roles and reasoning effort to a chat template. What it takes is left alone."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

Message = Mapping[str, Any]

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
INSTRUCTING = ("system", "developer")


def _takes(template: str, roles: Sequence[str], **settings: Any) -> bool:
    """Whether it renders messages of these roles, and drops none."""
    messages = [{"role": role, "content": f"<{at}:{role}>"} for at, role in enumerate(roles)]
    try:
        (prompt,), _ = render_jinja_template(
            [messages],
            chat_template=template,
            add_generation_prompt=True,
            **{"bos_token": "", "eos_token": ""} | settings,
        )
    except Exception:  # a template raises whatever it likes
        return False
    return all(message["content"] in prompt for message in messages)


def _parts(message: Message) -> list[Any]:
    content = message.get("content") or []
    parts = [content] if isinstance(content, str) else content
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]


def _joined(messages: Sequence[Message]) -> Message:
    groups = [parts for parts in map(_parts, messages) if parts]
    if all("text" in part for parts in groups for part in parts):
        texts = ("\n".join(part["text"] for part in parts) for parts in groups)
        return {"role": "system", "content": "\n\n".join(texts)}
    return {"role": "system", "content": list(itertools.chain(*groups))}


def _with_reasoning(message: Message) -> Message:
    """`reasoning_content` is the field's older name, which DeepSeek's and Qwen's APIs keep."""
    if message.get("reasoning") is None and message.get("reasoning_content"):
        return {**message, "reasoning": message["reasoning_content"]}
    return message


def _is_a_query(message: Message) -> bool:
    """Qwen's templates take a user's message that looks like a tool's result for one."""
    if message.get("role") != "user":
        return False
    text = "".join(str(part.get("text", "?")) for part in _parts(message)).strip()
    return not (text.startswith("<tool_response>") and text.endswith("</tool_response>"))


@dataclass(frozen=True)
class Template:
    """What a chat template takes."""

    efforts: tuple[str, ...]
    opening_roles: tuple[str, ...]  # of instructions before the first turn
    several_opening: bool
    later_roles: tuple[str, ...]  # of instructions between turns
    needs_a_query: bool = False

    def fit_effort(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """`settings` are the template's arguments. Of two efforts as near, the higher is taken."""
        effort, fitted = settings.get("reasoning_effort"), dict(settings)
        if effort == "none":
            fitted.setdefault("enable_thinking", False)
        if effort in EFFORTS and effort not in self.efforts:
            rank = EFFORTS.index
            thinking = [each for each in reversed(self.efforts) if each != "none"]
            nearest = min(thinking, key=lambda each: abs(rank(each) - rank(effort)), default=effort)
            fitted["reasoning_effort"] = nearest
        return fitted

    def _fit_opening(self, messages: list[Message]) -> list[Message]:
        if "system" not in self.opening_roles:  # nothing that we know would be better
            return messages
        if len(messages) > 1 and not self.several_opening:
            return [_joined(messages)]
        return [m if m["role"] in self.opening_roles else {**m, "role": "system"} for m in messages]

    def _fit_later(self, message: Message) -> Message:
        """An instruction stays in its place. At the top it would cost the whole cached prefix."""
        if (role := message.get("role")) not in INSTRUCTING or role in self.later_roles:
            return _with_reasoning(message)
        return {**message, "role": "system" if "system" in self.later_roles else "user"}

    def fit_messages(self, messages: Sequence[Message]) -> list[Message]:
        opening = list(itertools.takewhile(lambda m: m.get("role") in INSTRUCTING, messages))
        later = list(map(self._fit_later, messages[len(opening) :]))
        if self.needs_a_query and not any(map(_is_a_query, later)):
            later.insert(0, {"role": "user", "content": ""})
        return [*self._fit_opening(opening), *later]


@functools.lru_cache(maxsize=16)
def probe(template: str) -> Template:
    takes = functools.partial(_takes, template)
    if not takes(["user"]):  # it wants more than we know to give, so nothing is changed
        return Template(EFFORTS, INSTRUCTING, True, INSTRUCTING)
    return Template(
        tuple(effort for effort in EFFORTS if takes(["user"], reasoning_effort=effort)),
        tuple(role for role in INSTRUCTING if takes([role, "user"])),
        takes(["system", "system", "user"]),
        tuple(role for role in INSTRUCTING if takes(["user", "assistant", role, "user"])),
        not takes(["assistant"]),
    )
