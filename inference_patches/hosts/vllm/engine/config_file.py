"""Reads a --config file as its writer meant it. No message shows a value: it may be a key.

vLLM reads only the locale's encoding, drops `false` and unknown switches, and lets YAML make
numbers of keys and names. Until vLLM takes each value by its option's type.
"""

import argparse
import difflib
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from vllm.utils.argparse_utils import FlexibleArgumentParser

from inference_patches import secret_options
from inference_patches.errors import SetupError
from inference_patches.hosts.vllm import patching

SPECULATION = "--speculation"  # ours, which `serve` turns into vLLM's
_VLLMS_SPECULATION = ("--speculative-config", "--speculative_config", "-sc", "--spec-", "--spec_")
_NULL = "tag:yaml.org,2002:null"


def _find(key: Any, actions: Mapping[str, argparse.Action]) -> str:
    """As on a command line, an option may be abbreviated, or name a field after a dot."""
    if not (isinstance(key, str) and re.fullmatch(r"[a-z][a-z0-9_-]*(\.[\w.+]+)?", key, re.I)):
        raise ValueError("no option's name stands before the colon")
    name, dot, field = key.partition(".")
    option = "--" + name.replace("_", "-")
    known = {*actions, SPECULATION}
    meant = known & {option} or {each for each in known if each.startswith(option)}
    if len(meant) == 1:
        return meant.pop() + dot + field
    nearest = difflib.get_close_matches(option, known, n=1)
    hint = f"The nearest is `{nearest[0][2:]}`" if nearest else "`vllm serve --help=all` lists them"
    raise ValueError(f"there is no option `{name}`. {hint}")


def _text(node: yaml.Node, option: str) -> str:
    """As it was typed: 0123456 and 1.10 are no numbers to an option that takes text."""
    if not isinstance(node, yaml.ScalarNode) or node.tag.startswith("!"):
        raise ValueError(f"`{option[2:]}` takes plain text here. Put its value in quotes")
    if not node.style and node.start_mark.line != node.end_mark.line:
        raise ValueError("its value runs on into the next line. Indent no line but a nested one")
    text = "None" if node.tag == _NULL else str(node.value)
    if variable := re.fullmatch(r"\$\{([A-Za-z_]\w*)\}", text):
        if not (text := os.environ.get(variable[1], "")):
            raise ValueError(f"the variable {variable[1]} is not set")
    elif secret_options.of(option):
        if text.lower() in ("", "none", "false"):
            raise ValueError(f"`{option[2:]}` has no key. Give one, or remove the line")
        secret_options.require_expanded(text)
    return text


def _switch(option: str, node: yaml.Node, actions: Mapping[str, argparse.Action]) -> list[str]:
    is_on = yaml.SafeLoader.bool_values.get(_text(node, option).lower())
    if is_on is None:
        raise ValueError(f"`{option[2:]}` takes true or false")
    opposite = f"--{option[5:]}" if option.startswith("--no-") else f"--no-{option[2:]}"
    return [option] if is_on else [opposite] if opposite in actions else []


def _words(option: str, node: yaml.Node, actions: Mapping[str, argparse.Action]) -> list[str]:
    nargs = actions[option].nargs if option in actions else None
    if nargs == 0:
        return _switch(option, node, actions)
    if isinstance(node, yaml.MappingNode) and not secret_options.of(option):
        return [option, json.dumps(yaml.SafeLoader("").construct_document(node), default=str)]
    if isinstance(node, yaml.SequenceNode):
        items = [_text(item, option) for item in node.value]
        if any(re.match(r"-\D", item) for item in items):
            raise ValueError("a value in its list begins with a dash, and would be an option")
        return [option, *items] if items else []
    text = _text(node, option)
    if nargs == "?" and text.lower() == "true":
        return [option]
    return [f"{option}={text}"] if text.startswith("-") else [option, text]


def _settings(path: str) -> Iterator[tuple[yaml.Node, yaml.Node]]:
    shape = f"--config {path} is no file of `option: value` lines"
    try:
        document = yaml.compose(Path(path).read_bytes(), yaml.SafeLoader)
        if isinstance(document, yaml.MappingNode):
            yaml.SafeLoader("").flatten_mapping(document)
    except OSError as error:
        raise SetupError(f"--config {path} cannot be read: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = (error.problem_mark.line if error.problem_mark else 0) + 1
        cure = "Indent with spaces, not tabs, and put quotes round a value with symbols in it"
        raise SetupError(f"{shape}: line {line} is not YAML. {cure}") from None
    except yaml.YAMLError:
        raise SetupError(f"{shape}. Save it as UTF-8") from None
    if document is not None and not isinstance(document, yaml.MappingNode):
        raise SetupError(f"{shape}. Each needs a space after its colon")
    yield from document.value if document else ()


def _load(_: Any, parser: Any, path: str) -> list[str]:
    actions, words = parser._option_string_actions, []
    for key, value in _settings(path):
        try:
            words += _words(_find(key.value, actions), value, actions)
        except (ValueError, yaml.YAMLError) as error:
            cause = error if isinstance(error, ValueError) else "its value is not plain YAML"
            raise SetupError(f"--config {path}, line {key.start_mark.line + 1}: {cause}") from None
    return words


def _command_parser(parser: Any, words: list[str]) -> Any:
    commands = parser._subparsers._group_actions[0].choices if parser._subparsers else {}
    return _command_parser(commands[words[0]], words[1:]) if words[0] in commands else parser


def _pull(pull: Any, parser: Any, typed: list[str]) -> list[str]:
    """Under `serve`, the line also has vLLM's option in the place of ours."""
    parser = _command_parser(parser, typed)
    words: list[str] = pull(parser, typed)
    while SPECULATION in words and SPECULATION not in parser._option_string_actions:
        choice = words.pop(words.index(SPECULATION) + 1)
        words.remove(SPECULATION)
        if choice.lower() != "off" and not any(w.startswith(_VLLMS_SPECULATION) for w in words):
            raise SetupError(
                "Only `inference-patches serve` reads `speculation` in a --config file. Start with "
                "that, or give `speculative-config`."
            )
    return words


def install() -> None:
    patching.wrap(FlexibleArgumentParser, "load_config_file")(_load)
    patching.wrap(FlexibleArgumentParser, "_pull_args_from_config")(_pull)
