"""Gives an argument, which the model writes as bare text, the type of its JSON schema."""

import ast
import functools
import json
from collections.abc import Iterator
from typing import Any

from referencing import Registry
from referencing.jsonschema import DRAFT202012

_TYPES = {
    type(None): ("null",),
    bool: ("boolean",),
    int: ("integer", "number"),
    float: ("number",),
    str: ("string",),
    list: ("array",),
    dict: ("object",),
}
_KNOWN_TYPES = {name for names in _TYPES.values() for name in names}
_IMPLIED_TYPES = {"properties": "object", "items": "array", "prefixItems": "array"}
_DEEPEST = 32  # of references and branches


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _values(text: str) -> Iterator[Any]:
    """What the text spells in JSON or, as models also write, in Python."""
    for read in (functools.partial(json.loads, strict=False), ast.literal_eval):
        try:
            value = read(text.strip())
            # What a response cannot carry, such as NaN or half a surrogate pair, stays text.
            value = json.loads(json.dumps(value, allow_nan=False, ensure_ascii=False).encode())
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            continue
        yield value
        if isinstance(value, float) and value.is_integer():
            yield int(value)
        if isinstance(value, str):  # quoted once too often
            yield from _values(value)
        return


class Parameters:
    """A tool's schema. It is the client's, so any part of it may be malformed."""

    def __init__(self, schema: Any) -> None:
        self._root = schema if isinstance(schema, dict) else {}
        self.declared: dict[str, list[Any]] = {}  # each name's schema in each branch
        self.required: set[str] = set()
        self._others: list[Any] = []  # the schemas of names that are not declared
        self._collect(self._root, set(), is_certain=True)
        self.takes_any_name = bool(self._others) or not self.declared

    def _target(self, schema: dict[str, Any]) -> Any:
        """Of its `$ref`. The registry is empty, so nothing is ever fetched."""
        if "$ref" not in schema:
            return None
        try:
            resolver = Registry().resolver_with_root(DRAFT202012.create_resource(self._root))
            return resolver.lookup(schema["$ref"]).contents
        except Exception:  # a malformed schema raises whatever its shape leads to
            return None

    def _collect(self, schema: Any, seen: set[int], is_certain: bool, depth: int = 0) -> None:
        if not isinstance(schema, dict) or id(schema) in seen or depth > _DEEPEST:
            return
        seen.add(id(schema))
        if isinstance(properties := schema.get("properties"), dict):
            for name, part in properties.items():
                self.declared.setdefault(name, []).append(part)
        if is_certain:
            self.required |= {n for n in _listed(schema.get("required")) if isinstance(n, str)}
        if (other := schema.get("additionalProperties")) not in (None, False):
            self._others.append(other)
        if isinstance(patterns := schema.get("patternProperties"), dict):
            self._others += patterns.values()
        for part in [self._target(schema), *_listed(schema.get("allOf"))]:
            self._collect(part, seen, is_certain, depth + 1)
        for keyword in ("anyOf", "oneOf", "then", "else"):
            for part in _listed(schema.get(keyword)):
                self._collect(part, seen, False, depth + 1)

    def _fits(self, value: Any, schema: Any, known: dict[int, bool], depth: int = 0) -> bool:
        """By type and by choice. Limits, such as a length, are for the client to check."""
        if not isinstance(schema, dict) or depth > _DEEPEST:
            return schema is not False
        if id(schema) in known:
            return known[id(schema)]
        known[id(schema)] = False  # a schema that refers to itself adds nothing

        def fits(part: Any) -> bool:
            return self._fits(value, part, known, depth + 1)

        named = {name for name in map(str, _listed(schema.get("type"))) if name in _KNOWN_TYPES}
        types = named or {name for keyword, name in _IMPLIED_TYPES.items() if keyword in schema}
        kinds = _TYPES[type(value)]
        choices = [schema["const"]] if "const" in schema else _listed(schema.get("enum"))
        branches = [_listed(schema.get(keyword)) for keyword in ("anyOf", "oneOf")]
        known[id(schema)] = (value is None and schema.get("nullable") is True) or (
            (not types or not types.isdisjoint(kinds))
            and (not choices or any(c == value and kinds[-1] in _TYPES[type(c)] for c in choices))
            and all(map(fits, [self._target(schema), *_listed(schema.get("allOf"))]))
            and all(any(map(fits, parts)) for parts in branches if parts)
        )
        return known[id(schema)]

    def takes(self, name: str, value: Any) -> bool:
        schemas = self.declared.get(name) or self._others or [True]
        # A branch that only adds a description or a limit says nothing of the type.
        typed = [s for s in schemas if not (self._fits("", s, {}) and self._fits({}, s, {}))]
        return any(self._fits(value, schema, {}) for schema in typed or schemas)

    def read(self, name: str, text: str) -> Any:
        """A value of no type that fits stays text: the client's error then tells the model."""
        if not self.takes(name, text):
            return next((value for value in _values(text) if self.takes(name, value)), text)
        try:
            value = json.loads(text)
        except (ValueError, RecursionError):
            return text
        # Where a string fits too, `1.10` or `"a"` would lose characters as anything else.
        is_exact = isinstance(value, list | dict) or json.dumps(value) == text
        if isinstance(value, str) or not is_exact or not self.takes(name, value):
            return text
        return next(_values(text), text)
