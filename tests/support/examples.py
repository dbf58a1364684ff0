"""An example of each branch of a type that an API's own Python package defines."""

import collections.abc
import types
import typing

import typing_extensions as extended

from tests.support.scripted import data_url, png

IMAGE = data_url(png())
# No example names a host, so nothing is fetched.
_TEXTS = {"url": IMAGE, "image_url": IMAGE, "data": IMAGE.partition(",")[2], "arguments": "{}"}
_SCALARS = {bool: False, int: 1, float: 1.0, object: {}, typing.Any: {}}
_LISTS = (list, collections.abc.Iterable, collections.abc.Sequence)
_DEEPEST = 5


def _objects(kind, depth):
    """One with the required fields alone, and then one for each branch of each field."""
    fields = extended.get_type_hints(kind, include_extras=True)
    choices = {name: examples(field, name, depth + 1) for name, field in fields.items()}
    least = {
        name: choices[name][0]
        for name, field in fields.items()
        if extended.get_origin(field) is extended.Required or name == "type"
    }
    if depth > _DEEPEST:
        return [least]
    branches = ({name: value} for name, values in choices.items() for value in values)
    return [least, *(least | branch for branch in branches if not branch.items() <= least.items())]


def examples(kind, name="", depth=0):
    origin, parts = extended.get_origin(kind), extended.get_args(kind)
    if origin in (extended.Required, extended.NotRequired, extended.Annotated):
        return examples(parts[0], name, depth)
    if origin in (typing.Union, types.UnionType):
        return [value for part in parts for value in examples(part, name, depth)]
    if origin in (typing.Literal, extended.Literal):
        return list(parts)
    if origin in _LISTS or "Sequence" in getattr(origin, "__name__", ""):
        return [[value] for value in examples(parts[0], name, depth + 1)]
    if origin in (dict, collections.abc.Mapping):
        return [{"type": "object"} if "schema" in name or name == "parameters" else {}]
    if extended.is_typeddict(kind):
        return _objects(kind, depth)
    if kind is type(None):
        return [None]
    if kind is str:
        return [_TEXTS.get(name, "word")]
    return [_SCALARS[kind]] if kind in _SCALARS else []  # such as a file
