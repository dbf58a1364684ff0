"""What the model reads in place of something that it cannot take.

A note depends on its subject alone, so that it leaves a cached prefix as it was.
"""

import base64
import binascii
import json
from collections.abc import Iterable
from typing import Any

_LONGEST = 2000
# These are bytes, or mean something only to the service that made them.
_OPAQUE = frozenset(
    {"type", "id", "call_id", "tool_use_id", "cache_control", "signature", "data", "file_data"}
    | {"encrypted_content", "encrypted_index", "encrypted_stdout", "image_url"}
)


def left_out(subject: str, cause: str = "you cannot read it on this server") -> str:
    return f"[{subject} was left out here: {cause}. Say so if it matters.]"


def file(name: str | None, data: str | None = None) -> str:
    """`data` is a data URL. A text is there to be read."""
    subject = f"The file {name[:200]}" if name else "A file"
    header, _, encoded = (data or "").partition(",")
    if header.startswith(("data:text/", "data:application/json")) and header.endswith(";base64"):
        try:
            return f"[{subject}]\n{base64.b64decode(encoded).decode(errors='replace')}"
        except (binascii.Error, ValueError):
            return left_out(subject, "its data is damaged")
    return left_out(subject, "you cannot read its format on this server. Read it as text instead")


def _readable(value: Any) -> Any:
    if isinstance(value, dict):
        return {k: _readable(v) for k, v in value.items() if k not in _OPAQUE and v is not None}
    return list(map(_readable, value)) if isinstance(value, list) else value


def foreign(kind: str, block: dict[str, Any]) -> str:
    """Of a block that another service wrote, such as the result of its web search."""
    if kind == "image_generation_call":  # whose result is the image's bytes
        block = block | {"result": None}
    if not (readable := _readable(block)):
        return left_out(f"A {kind[:100]} block")
    text = json.dumps(readable, ensure_ascii=False)
    rest = f" and {len(text) - _LONGEST} more characters" if len(text) > _LONGEST else ""
    return f"[A record of {kind[:100]}, which this server does not run: {text[:_LONGEST]}{rest}]"


def missing_tools(names: Iterable[str]) -> str:
    listed = ", ".join(dict.fromkeys(name[:100] for name in names))
    return f"[This server cannot run these tools, so do not call them: {listed}.]"


def loaded_tool(name: str) -> str:
    return f"[The tool {name} is ready to be called.]"


FAILED_CALL = "[The call failed.]"
