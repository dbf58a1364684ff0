"""A conversation with a running server, and how fast each answer came."""

import contextlib
import time
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any

from inference_patches.client.connection import Connection

_SHORTEST_TIMED = 0.05  # seconds. Tokens that come in one burst show no speed


@dataclass
class Answer:
    reasoning: str = ""
    content: str = ""
    finish: str | None = None
    tokens: int = 0
    cached: int | None = None
    prompt_tokens: int = 0
    started: float = field(default_factory=time.monotonic)
    first: tuple[float, int] | None = None  # when tokens first came, and how many
    last: float = 0

    def count(self, usage: dict[str, Any]) -> None:
        self.prompt_tokens = usage["prompt_tokens"]
        self.cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", self.cached)
        if usage["completion_tokens"] > self.tokens:
            self.tokens, self.last = usage["completion_tokens"], time.monotonic()
            self.first = self.first or (self.last, self.tokens)

    def figures(self) -> str:
        if not self.first:
            return "no tokens"
        (arrival, early), parts = self.first, [f"{self.tokens:,} tokens"]
        if self.last - arrival > _SHORTEST_TIMED:
            parts.append(f"{(self.tokens - early) / (self.last - arrival):,.0f} tokens/s")
        parts.append(f"first token in {arrival - self.started:.2f} s")
        if self.cached is not None:
            parts.append(f"{self.cached:,} of {self.prompt_tokens:,} cached")
        return ", ".join(parts)


@dataclass
class Conversation:
    server: Connection
    system: str | None = None
    effort: str | None = None
    turns: list[tuple[str, Answer]] = field(default_factory=list)

    def _messages(self) -> list[dict[str, str]]:
        messages = [{"role": "system", "content": self.system}] if self.system else []
        for question, answer in self.turns:
            messages.append({"role": "user", "content": question})
            said = {"reasoning": answer.reasoning, "content": answer.content}
            messages.append({"role": "assistant", **said})
        return messages

    def ask(self, question: str, answer: Answer) -> Generator[tuple[str, str], None, None]:
        """Yields `reasoning` or `content` with each piece of text, which `answer` collects."""
        chunks = self.server.chat(
            messages=[*self._messages(), {"role": "user", "content": question}],
            reasoning_effort=self.effort,
            stream_options={"include_usage": True, "continuous_usage_stats": True},
        )
        with contextlib.closing(chunks):
            for chunk in chunks:
                if usage := chunk.get("usage"):
                    answer.count(usage)
                for choice in chunk["choices"]:
                    answer.finish = choice.get("finish_reason") or answer.finish
                    for kind in ("reasoning", "content"):
                        if text := choice["delta"].get(kind):
                            setattr(answer, kind, getattr(answer, kind) + text)
                            yield kind, text
