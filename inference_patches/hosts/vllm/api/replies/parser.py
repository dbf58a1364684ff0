"""Our reader behind vLLM's interfaces for parsers, under the names that Qwen's recipes give."""

import contextvars
import functools
import json
from collections.abc import Sequence
from typing import Any

import xgrammar
from vllm.entrypoints.generate.base.protocol import (
    DeltaFunctionCall,
    DeltaMessage,
    DeltaToolCall,
    FunctionCall,
)
from vllm.entrypoints.generate.base.serving import GenerateBaseServing
from vllm.parser import ParserManager
from vllm.parser.abstract_parser import DelegatingParser
from vllm.parser.metrics import record_tool_parser_invocation
from vllm.renderers.chat_utils import make_tool_call_id
from vllm.tool_parsers.qwen3_engine_tool_parser import Qwen3EngineToolParser
from vllm.tool_parsers.utils import get_function_tools

from inference_patches.hosts.vllm import patching
from inference_patches.hosts.vllm.api.replies import reader
from inference_patches.hosts.vllm.api.replies.calls import Tools
from inference_patches.hosts.vllm.api.replies.reasoner import Reasoner
from inference_patches.hosts.vllm.api.replies.schema import Parameters

_finish_reason = contextvars.ContextVar[str | None]("finish_reason", default=None)


def _is_cut() -> bool:
    return _finish_reason.get() not in (None, "stop")


def _tools(request: Any) -> Tools:
    functions = (getattr(tool, "function", tool) for tool in get_function_tools(request.tools))
    schemas = {function.name: function.parameters for function in functions}
    return functools.cache(lambda name: Parameters(schemas[name]) if name in schemas else None)


@functools.lru_cache(maxsize=256)
def _has_a_grammar(schema: str) -> bool:
    try:
        xgrammar.Grammar.from_json_schema(schema)
    except RuntimeError:
        return False
    return True


class ReplyParser(DelegatingParser):
    """vLLM's own parsers still make the grammars of forced calls and strict tools."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._prompt: Sequence[int] = ()
        self._reader: reader.Reader | None = None
        self._thought: list[str] = []
        self._thought_tokens: int | None = None
        self._is_finished = False

    def set_prompt_token_ids(self, prompt_token_ids: Sequence[int]) -> None:
        super().set_prompt_token_ids(prompt_token_ids)
        self._prompt = prompt_token_ids

    def adjust_request(self, request: Any) -> Any:
        """A strict tool whose schema makes no grammar would be refused on every turn."""
        for entry in request.tools or ():
            for tool in getattr(entry, "tools", [entry]):  # of a namespace
                if getattr(function := getattr(tool, "function", tool), "strict", False):
                    function.strict = _has_a_grammar(json.dumps(function.parameters or {}))
        return super().adjust_request(request)

    def _rules(self, request: Any) -> reader.Rules:
        may_call = self.tool_parser and request.tools and request.tool_choice != "none"
        return reader.Rules(
            thinks=bool(self.reasoning_parser) and not self.is_reasoning_end(self._prompt),
            tools=_tools(request) if may_call else None,
            has_one_call=request.parallel_tool_calls is False,
            has_grammar=request.extract_structured_outputs() is not None,
        )

    def _note(self, reply: reader.Reply, request: Any, is_streaming: bool) -> None:
        self._thought.append(reply.thought)
        if self._is_finished and self.tool_parser and request.tools:
            record_tool_parser_invocation(
                is_tool_called=bool(reply.calls), is_streaming=is_streaming, request=request
            )

    def parse(
        self,
        model_output: str,
        request: Any,
        enable_auto_tools: bool = False,
        model_output_token_ids: Sequence[int] = (),
    ) -> tuple[str | None, str | None, list[FunctionCall]]:
        reply = reader.read(model_output, self._rules(request), _is_cut())
        self._thought, self._thought_tokens, self._is_finished = [], None, True
        self._note(reply, request, is_streaming=False)
        calls = [FunctionCall(name=call.name, arguments=call.arguments) for call in reply.calls]
        return reply.thought or None, reply.answer or None, calls

    def parse_delta(
        self,
        delta_text: str,
        delta_token_ids: list[int],
        request: Any,
        prompt_token_ids: list[int] | None = None,
        *,
        finished: bool,
    ) -> DeltaMessage | None:
        if self._reader is None:
            self._prompt = prompt_token_ids or self._prompt
            self._reader = reader.Reader(self._rules(request))
        self._is_finished, stream = finished, self._reader
        reply = stream.finish(delta_text, _is_cut()) if finished else stream.feed(delta_text)
        self._note(reply, request, is_streaming=True)
        fields = {
            "reasoning": reply.thought if request.include_reasoning else "",
            "content": reply.answer,
            "tool_calls": [
                DeltaToolCall(
                    id=make_tool_call_id(),
                    type="function",
                    index=index,
                    function=DeltaFunctionCall(name=call.name, arguments=call.arguments),
                )
                for index, call in enumerate(reply.calls)
            ],
        }
        given = {name: value for name, value in fields.items() if value}
        return DeltaMessage(**given) if given else None

    def _count_thought(self, token_ids: Sequence[int]) -> int:
        """Up to the first tag that the thought does not hold."""
        if not (thought := "".join(self._thought)):
            return 0
        for tag in (reader.END_OF_THOUGHT, "<tool_call>"):
            token = self.model_tokenizer.convert_tokens_to_ids(tag)
            places = [at for at, each in enumerate(token_ids) if each == token]
            if later := places[thought.count(tag) :]:
                return later[0]
        return len(token_ids)

    def count_reasoning_tokens(self, token_ids: Sequence[int]) -> int:
        """vLLM may ask at every step."""
        if self._reader and self._reader.is_thinking and not self._is_finished:
            return len(token_ids)
        if self._thought_tokens is None:
            self._thought_tokens = self._count_thought(token_ids)
        return self._thought_tokens


def _composing(compose: Any, *args: Any, **kwargs: Any) -> Any:
    """Only both parsers together can tell a call from a thought about one.

    Until vLLM's registries take one parser for both, or its own reads replies without loss.
    """
    stock = compose(*args, **kwargs)
    if stock is None or stock.__bases__ != (DelegatingParser,):
        return stock
    is_ours = stock.reasoning_parser_cls in (Reasoner, None)
    if not is_ours or stock.tool_parser_cls not in (Qwen3EngineToolParser, None):
        return stock
    return type(ReplyParser.__name__, (ReplyParser, stock), {})


def _noting_the_finish(check: Any, serving: Any, finish_reason: str | None, *rest: Any) -> None:
    """Each API calls this just before its parser. Until vLLM tells parsers why a reply ended."""
    _finish_reason.set(finish_reason)
    check(serving, finish_reason, *rest)


def install() -> None:
    patching.wrap(ParserManager, "_compose_parser")(_composing)
    patching.wrap(GenerateBaseServing, "_raise_if_error")(_noting_the_finish)
