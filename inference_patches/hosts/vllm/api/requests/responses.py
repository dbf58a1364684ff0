"""OpenAI's responses API. Until vLLM takes every item and tool that it defines."""

from typing import Any

from inference_patches.hosts.vllm.api.requests import notes
from inference_patches.hosts.vllm.api.requests.fields import Node

Item = dict[str, Any]

_TAKEN_AS_THEY_ARE = ("function_call", "custom_tool_call", "tool_search_call")
_OUTPUTS = ("function_call_output", "custom_tool_call_output")
_WITH_TOOLS = ("tool_search_output", "additional_tools")
_OPENAIS_OWN = ("service_tier", "prompt_cache_options")
_LOGPROBS = "message.output_text.logprobs"  # all else that `include` names comes from hosted tools


def _text(text: str) -> Item:
    return {"type": "input_text", "text": text}


def _part(part: Node) -> Item:
    match kind := part.require("type", str):
        case "input_text" | "output_text" | "text" | "reasoning_text" | "summary_text":
            return _text(part.require("text", str))
        case "refusal":
            return _text(part.require("refusal", str))
        case "input_image" if url := part.get("image_url", str):
            return {"type": kind, "image_url": url, "detail": "auto"}
        case "input_image":
            return _text(notes.left_out("An image", "it is stored with another service"))
        case "input_file":
            return _text(notes.file(part.get("filename", str), part.get("file_data", str)))
    return _text(notes.foreign(kind, part.value))


def _content(item: Node, name: str) -> str | list[Item]:
    if not item.has_list(name):
        return item.value.get(name) or ""
    return [_part(part) for part in item.children(name, "input_text")]


def _joined(item: Node, name: str, separator: str) -> str:
    """vLLM would keep only the first part."""
    if isinstance(parts := _content(item, name), str):
        return parts
    return separator.join(part.get("text", notes.left_out("An image")) for part in parts)


def _message(item: Node) -> Item:
    role = item.require("role", str)
    item.require("content", str, list)
    if role != "assistant":
        return {"type": "message", "role": role, "content": _content(item, "content")}
    content = [{"type": "output_text", "text": _joined(item, "content", "")}]
    status = item.get("status", str)  # which says whether the model is to go on with it
    return {"type": "message", "role": role, "content": content, "status": status}


def _item(item: Node, missing: list[str]) -> Item:
    is_a_reference = item.value.keys() <= {"id", "type"} and "id" in item.value
    kind = item.get("type", str) or ("item_reference" if is_a_reference else "message")
    if kind == "message":
        return _message(item)
    if kind == "reasoning":  # another service's is encrypted, and perhaps has a summary
        thought = _joined(item, "content", "\n") or _joined(item, "summary", "\n")
        content = [{"type": "reasoning_text", "text": thought}]
        return {"type": kind, "content": content, "status": item.get("status", str)}
    if kind in _OUTPUTS:
        item.require("output", str, list)
        call = item.get("call_id", str) or "unknown"
        return {"type": kind, "call_id": call, "output": _content(item, "output")}
    if kind in _WITH_TOOLS:
        return item.value | {"tools": _tools(item, missing)}
    if kind in _TAKEN_AS_THEY_ARE:
        return item.value
    return {"type": "message", "role": "user", "content": notes.foreign(kind, item.value)}


def _without_grammar(tool: Node) -> Item:
    """vLLM cannot enforce it, so the model reads it. Codex's `apply_patch` has one."""
    layout = Node(tool.get("format", dict) or {}, tool.place("format"))
    if layout.value.get("type") != "grammar":
        return tool.value
    grammar = f"The input follows this {layout.get('syntax', str)} grammar:\n"
    texts = tool.get("description", str), grammar + layout.require("definition", str)
    return tool.value | {"format": None, "description": "\n\n".join(filter(None, texts))}


def _tools(owner: Node, missing: list[str], is_namespace: bool = False) -> list[Item]:
    """Those that the client runs. Adds the names of the others to `missing`."""
    kept = []
    for tool in owner.children("tools"):
        kind = tool.require("type", str)
        if kind == "function" or (
            kind == "tool_search" and tool.value.get("execution") == "client"
        ):
            kept.append(tool.value)
        elif kind == "custom" and not is_namespace:
            kept.append(_without_grammar(tool))
        elif kind == "namespace" and not is_namespace:
            tool.require("name", str)
            kept.append(tool.value | {"tools": _tools(tool, missing, is_namespace=True)})
        else:
            missing.append(tool.get("name", str) or tool.get("server_label", str) or kind)
    return kept


def _tool_choice(body: Node, missing: list[str]) -> Any:
    choice, tools = body.get("tool_choice", str, dict) or "auto", body.value["tools"]
    if isinstance(choice, str):
        return "auto" if missing and not tools and choice == "required" else choice
    kind = (node := body.child("tool_choice")).require("type", str)
    if kind == "allowed_tools":
        names = [tool.get("name", str) for tool in node.children("tools")]
        allowed = [t for t in tools if t["type"] == "namespace" or t.get("name") in names]
        body.value["tools"] = allowed
        return (node.get("mode", str) or "auto") if allowed else "auto"
    return choice if kind in ("function", "custom") else "auto"


def normalize(body: Node) -> None:
    missing: list[str] = []
    body.value["tools"] = _tools(body, missing)
    body.require("input", str, list)
    if not body.has_list("input"):
        body.value["input"] = [{"role": "user", "content": body.value["input"]}]
    body.value["input"] = [_item(item, missing) for item in body.children("input")]
    if missing:
        texts = body.get("instructions", str), notes.missing_tools(missing)
        body.value["instructions"] = "\n\n".join(filter(None, texts))
    body.value["tool_choice"] = _tool_choice(body, missing)
    body.value["include"] = [name for name in body.get("include", list) or () if name == _LOGPROBS]
    for name in (*_OPENAIS_OWN, *(name for name, value in body.value.items() if value is None)):
        body.value.pop(name, None)
