"""OpenAI's chat completions API. Until vLLM takes every part, role and tool that it defines."""

import json
from typing import Any

from vllm.renderers.chat_utils.chat_message import MM_PARSER_MAP

from inference_patches.hosts.vllm.api.requests import notes
from inference_patches.hosts.vllm.api.requests.fields import Node

_TEXT_FIELDS = {
    **dict.fromkeys(("text", "input_text", "output_text"), "text"),
    **{kind: kind for kind in ("refusal", "thinking")},
}


def _part(part: Node) -> dict[str, Any]:
    kind = part.get("type", str)
    if kind in _TEXT_FIELDS:
        text = part.require(_TEXT_FIELDS[kind], str)
    elif kind == "file":
        file = part.child("file")
        text = notes.file(file.get("filename", str), file.get("file_data", str))
    elif kind == "tool_reference":
        text = notes.loaded_tool(part.get("name", str) or part.require("tool_name", str))
    elif kind and kind not in MM_PARSER_MAP:
        text = notes.foreign(kind, part.value)
    elif kind in ("image_url", "video_url", "audio_url") and "uuid" not in part.value:
        url = part.require(kind, dict, str)
        url = url if isinstance(url, str) else part.child(kind).require("url", str)
        return {"type": kind, kind: {"url": url}}
    else:
        return part.value
    return {"type": "text", "text": text}


def _call(call: Node) -> dict[str, Any]:
    if call.value.get("type") == "custom":
        tool = call.child("custom")
        arguments = {"input": tool.get("input", str) or ""}
    else:
        tool = call.child("function")
        arguments = tool.get("arguments", str, dict) or {}
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    function = {"name": tool.require("name", str), "arguments": text}
    return {"id": call.get("id", str) or "unknown", "type": "function", "function": function}


def _normalize_message(message: Node) -> None:
    fields, role = message.value, message.require("role", str)
    if message.has_list("content"):
        fields["content"] = [_part(part) for part in message.children("content", "text")]
    elif role != "assistant":
        fields["content"] = fields.get("content") or ""
    calls = list(message.children("tool_calls"))
    if message.get("function_call", dict):  # the API's older form
        calls.append(Node({"function": fields.pop("function_call")}, message.path))
    if calls:
        fields["tool_calls"] = [_call(call) for call in calls]
    if role in ("function", "tool"):
        fields |= {"role": "tool", "tool_call_id": message.get("tool_call_id", str) or "unknown"}
    if message.get("audio", dict) and not fields.get("content"):
        fields["content"] = notes.left_out("An audio reply")


def _tools(body: Node) -> list[str]:
    """Returns the names of those that go: vLLM's replies have no form for their calls."""
    kept, gone = {}, [function.require("name", str) for function in body.children("functions")]
    for tool in body.children("tools"):
        if (kind := tool.get("type", str) or "function") == "function":
            kept[tool.child("function").require("name", str)] = tool.value
        else:
            gone.append(tool.child(kind).require("name", str) if kind == "custom" else kind)
    if body.value.get("web_search_options") is not None:
        gone.append("web_search")
    choice = body.get("tool_choice", str, dict)
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        allowed = body.child("tool_choice").child("allowed_tools")
        functions = (tool for tool in allowed.children("tools") if "function" in tool.value)
        names = {tool.child("function").get("name", str) for tool in functions}
        kept = {name: tool for name, tool in kept.items() if name in names}
        choice = allowed.get("mode", str) if kept else None
    elif (gone and not kept) or (isinstance(choice, dict) and choice.get("type") == "custom"):
        choice = None
    body.value.update(tools=list(kept.values()) or None, tool_choice=choice)
    return gone


def normalize(body: Node) -> None:
    messages = body.require("messages", list)
    for message in body.children("messages"):
        _normalize_message(message)
    if missing := _tools(body):
        first_turn = (
            at for at, m in enumerate(messages) if m["role"] not in ("system", "developer")
        )
        note = {"role": "system", "content": notes.missing_tools(missing)}
        messages.insert(next(first_turn, len(messages)), note)
