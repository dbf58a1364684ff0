"""Tells the engine where a thought ends, which is where a grammar takes over."""

from collections.abc import Sequence

from vllm.parser.engine.parser_engine import ReasoningEnd
from vllm.reasoning.qwen3_engine_reasoning_parser import Qwen3ParserReasoningAdapter


class Reasoner(Qwen3ParserReasoningAdapter):
    """vLLM's would force a thought that mentions `<tool_call>` to become a call.

    Until vLLM's ends a thought at `</think>` alone.
    """

    @property
    def reasoning_end_token_ids(self) -> frozenset[int]:
        return frozenset(super().reasoning_end_token_ids - super().implicit_reasoning_end_token_ids)

    @property
    def implicit_reasoning_end_token_ids(self) -> frozenset[int]:
        return frozenset()

    def find_reasoning_end(self, token_ids: Sequence[int]) -> ReasoningEnd | None:
        if not (ends := self.reasoning_end_token_ids):
            return None
        places = (at for at, token in enumerate(token_ids) if token in ends)
        return ReasoningEnd(next(places, len(token_ids)), False)
