"""A process that reads `vllm serve` command lines with vLLM's own parser.

Each line of its input is a JSON request, and each line of its output the reply. It is a process of
its own since importing vLLM fixes a platform.
"""

import argparse
import dataclasses
import enum
import gc
import json
import os
import re
import sys
from collections.abc import Sequence
from typing import Annotated, Any, NoReturn

from inference_patches import secret_options
from inference_patches.hosts.vllm.platform import compiled_ops

_PLACEHOLDER = "MODEL"  # some of vLLM's ways work only after a model


def _refuse(message: str) -> NoReturn:
    raise ValueError(re.sub(r"(?<=ambiguous option: )([^=]*)=.*(?= could match)", r"\1", message))


def _check_values(options: dict[str, Any]) -> None:
    """vLLM would find these faults a minute later, and end in a traceback."""
    import pydantic
    from vllm import config

    sections = config.CacheConfig, config.ModelConfig, config.ParallelConfig, config.SchedulerConfig
    limits = {n: f.metadata for each in sections for n, f in each.__pydantic_fields__.items()}
    for name, value in options.items():
        if type(value) not in (int, float):
            continue
        option = f"--{name.replace('_', '-')} {value}"
        if name.endswith("_parallel_size") and value < 1:
            _refuse(f"{option}: it must be 1 or more")
        number: Any = Annotated[(float, pydantic.AllowInfNan(False), *limits.get(name, ()))]
        try:
            pydantic.TypeAdapter(number).validate_python(value)
        except pydantic.ValidationError as error:
            _refuse(f"{option}: {error.errors()[0]['msg'].lower()}")
    if backend := options.get("attention_backend"):
        try:
            config.AttentionConfig.validate_backend_before(backend)
        except (KeyError, ValueError):
            _refuse(f"it has no attention backend {backend}. Drop the option: ours needs none")


def _check_parsers(options: dict[str, Any]) -> None:
    from vllm.reasoning import ReasoningParserManager
    from vllm.tool_parsers import ToolParserManager

    for name, plugin, manager in (
        ("tool_call_parser", "tool_parser_plugin", ToolParserManager),
        ("reasoning_parser", "reasoning_parser_plugin", ReasoningParserManager),
    ):
        known = manager.list_registered()
        if options.get(name) and not options.get(plugin) and options[name] not in known:
            _refuse(f"--{name.replace('_', '-')} {options[name]} is none of {', '.join(known)}")


class Reader:
    def __init__(self) -> None:
        compiled_ops.replace()
        from vllm import platforms
        from vllm.platforms.cpu import CpuPlatform

        from inference_patches.hosts.vllm.engine import config_file
        from inference_patches.hosts.vllm.patching import replace

        replace(platforms, "_current_platform", CpuPlatform(), __name__)  # its defaults need one
        from vllm.entrypoints.cli.serve import ServeSubcommand
        from vllm.utils.argparse_utils import FlexibleArgumentParser

        class Parser(FlexibleArgumentParser):
            error = staticmethod(_refuse)

            def parse_known_args(self, *args: Any, **kwargs: Any) -> Any:
                parsed, unknown = super().parse_known_args(*args, **kwargs)
                parsed.unknown = getattr(parsed, "unknown", []) + unknown
                return parsed, []

        config_file.install()
        self._command, self._parser = ServeSubcommand(), Parser()
        serve = self._command.subparser_init(self._parser.add_subparsers())
        actions = list(serve._actions)
        serve.add_argument(config_file.SPECULATION, default=argparse.SUPPRESS)
        self._defaults = {action.dest: action.default for action in actions}
        for action in actions:  # so that a result holds just what was given
            action.default = argparse.SUPPRESS

    def _parse(self, words: Sequence[str]) -> dict[str, Any]:
        options = vars(self._parser.parse_args(["serve", _PLACEHOLDER, *words]))
        del options["model_tag"]
        return options

    def read(self, typed: list[str]) -> dict[str, Any]:
        """Takes the model out of the words, wherever it stands."""
        # vLLM accepts --config=FILE, and then does not read the file.
        split = (word.split("=", 1) if word.startswith("--config=") else [word] for word in typed)
        words, model = [word for parts in split for word in parts], None
        if words and not words[0].startswith("-"):
            model, *words = words
        options = self._parse(words)
        if not model and len(unknown := options["unknown"]) == 1 and not unknown[0].startswith("-"):
            (model,) = unknown
            shorter = (words[:at] + words[at + 1 :] for at, w in enumerate(words) if w == model)
            words = next((rest for rest in shorter if self._means(rest, options)), words)
            options = self._parse(words)
        if "config" in options:
            _refuse("a --config file cannot name another")
        if unknown := options.pop("unknown"):
            _refuse(f"it does not know {secret_options.describe_unknown(unknown)}")
        for key in options.get("api_key") or ():
            secret_options.require_expanded(key or "")
        _check_values(options)
        _check_parsers(options)
        return {"model": model or options.get("model"), "words": words, "options": options}

    def _means(self, words: list[str], options: dict[str, Any]) -> bool:
        try:
            return _as_json(self._parse(words)) == _as_json(options | {"unknown": []})
        except ValueError:
            return False

    def validate(self, words: list[str]) -> dict[str, Any]:
        """Of a whole line, since some options need others."""
        self._command.validate(argparse.Namespace(**self._defaults | self._parse(words)))
        return self.read(words)

    def knows_model(self, architectures: list[str], model_type: str) -> dict[str, bool]:
        from vllm.model_executor.models.registry import ModelRegistry
        from vllm.transformers_utils.config import _CONFIG_REGISTRY

        names = {ModelRegistry._normalize_arch(name, None) for name in architectures}
        return {
            "architecture": bool(names & ModelRegistry.get_supported_archs()),
            "model_type": model_type in _CONFIG_REGISTRY,
        }


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return value.name if isinstance(value, enum.Enum) else str(value)


def _as_json(value: Any) -> str:
    return json.dumps(value, default=_plain, skipkeys=True)


def main() -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # vLLM logs there
    gc.disable()  # it would take a seventh of the imports' time, and this process is short-lived
    reader = Reader()
    for line in sys.stdin:
        request = json.loads(line)
        os.chdir(request["folder"])
        try:
            reply = getattr(reader, request["question"])(*request["details"])
        except IndexError:
            reply = {"error": "the last option has no value"}
        except (Exception, SystemExit) as error:  # each type of option raises its own
            reply = {"error": str(error) if isinstance(error, Exception) else "it asks for help"}
        print(_as_json(reply), file=replies)


if __name__ == "__main__":
    main()
