"""Anthropic's messages API. Until vLLM takes every block and tool that it defines."""

from typing import Any

from inference_patches.hosts.vllm.api.requests import notes
from inference_patches.hosts.vllm.api.requests.fields import Node

Block = dict[str, Any]

_IN_A_TURN = ("tool_use", "thinking", "redacted_thinking")
_TOOL_CHANGES = ("tool_addition", "tool_removal")
_LEAST_BUDGET = 1024


def _text(text: str) -> Block:
    return {"type": "text", "text": text}


def _image(block: Node) -> Block:
    source = block.child("source")
    kind = source.get("type", str) or "base64"
    if kind not in ("base64", "url"):
        return _text(notes.left_out("An image", "it is stored with another service"))
    source.require("url" if kind == "url" else "data", str)
    return block.value


def _document(block: Node) -> list[Block]:
    source, title = block.child("source"), block.get("title", str)
    heading = "\n".join(filter(None, [f"[{title or 'A document'}]", block.get("context", str)]))
    if source.value.get("type") == "text":
        return [_text(f"{heading}\n{source.require('data', str)}\n")]
    if source.value.get("type") == "content":
        return [_text(heading + "\n"), *_content(source)]
    return [_text(notes.file(title))]


def _plain(block: Node) -> list[Block]:
    """As text and images, which may stand anywhere."""
    match kind := block.require("type", str):
        case "text":
            return [_text(block.require("text", str))]
        case "image":
            return [_image(block)]
        case "document":
            return _document(block)
        case "search_result":
            names = filter(None, (block.get(name, str) for name in ("title", "source")))
            return [_text(f"[{', '.join(names)}]\n"), *_content(block)]
        case "tool_reference":
            return [
                _text(notes.loaded_tool(block.get("name", str) or block.require("tool_name", str)))
            ]
        case "compaction" if isinstance(block.value.get("content"), str):  # a summary
            return [_text(block.value["content"])]
    return [_text(notes.foreign(kind, block.value))]


def _content(owner: Node, name: str = "content") -> list[Block]:
    if not owner.has_list(name):
        return [_text(text)] if (text := owner.value.get(name)) else []
    return [plain for block in owner.children(name, "text") for plain in _plain(block)]


def _as_instructions(blocks: list[Block]) -> list[Block]:
    """vLLM would drop an image there."""
    note = _text(notes.left_out("An image", "instructions can hold only text"))
    return [note if block["type"] == "image" else block for block in blocks]


def _is_the_clients(tool: Node) -> bool:
    """The others have no schema: Anthropic runs them, or has trained its models on them."""
    return tool.get("type", str) in (None, "custom")


def _changes_a_known_tool(block: Node, names: set[str]) -> bool:
    change = block.child("tool")
    if change.value.get("type") != "tool_definition":
        return change.get("name", str) in names
    if is_known := _is_the_clients(tool := change.child("definition")):
        names.add(tool.require("name", str))
    return is_known


def _blocks(message: Node, tool_names: set[str]) -> list[Block]:
    is_system, blocks = message.value.get("role") == "system", []
    for block in message.children("content", "text"):
        kind = block.require("type", str)
        if kind == "tool_result" and not is_system:
            failure = [_text(notes.FAILED_CALL)] if block.value.get("is_error") is True else []
            blocks.append(block.value | {"content": failure + _content(block)})
        elif (kind in _IN_A_TURN and not is_system) or (
            kind in _TOOL_CHANGES and is_system and _changes_a_known_tool(block, tool_names)
        ):
            blocks.append(block.value)
        else:
            blocks += _plain(block)
    return _as_instructions(blocks) if is_system else blocks


def _tools(body: Node) -> tuple[set[str], list[str]]:
    """Returns the names of those that stay, and of those that go."""
    tools = list(body.children("tools"))
    kept = [tool for tool in tools if _is_the_clients(tool)]
    gone = [t.get("name", str) or t.value["type"] for t in tools if not _is_the_clients(t)]
    gone += [server.require("name", str) for server in body.children("mcp_servers")]
    body.value["tools"] = [tool.value for tool in kept] or None
    choice = body.get("tool_choice", dict) or {}
    if choice.get("name") in gone or (not kept and (gone or choice.get("type") == "auto")):
        body.value["tool_choice"] = None
    return {tool.require("name", str) for tool in kept}, gone


def _fit_the_thinking(body: Node) -> None:
    """An interleaved thought's budget spans several replies, and `max_tokens` may have been cut."""
    thinking, most = body.get("thinking", dict) or {}, body.value.get("max_tokens")
    thinking.pop("display", None)  # vLLM ignores it, but refuses its newer values
    budget = thinking.get("budget_tokens")
    if isinstance(budget, int) and isinstance(most, int) and budget >= max(most, _LEAST_BUDGET):
        body.value["thinking"] = {"type": "adaptive"}


def normalize(body: Node) -> None:
    tool_names, missing = _tools(body)
    for message in body.children("messages"):
        if message.has_list("content"):
            message.value["content"] = _blocks(message, tool_names)
    note = [_text("\n\n" + notes.missing_tools(missing))] if missing else []
    body.value["system"] = _as_instructions(_content(body, "system")) + note
    _fit_the_thinking(body)
