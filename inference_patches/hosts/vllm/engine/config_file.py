"""Has vLLM read a --config file as its writer meant it, in both releases."""

import tempfile
from pathlib import Path
from typing import Any

import yaml
from vllm.utils.argparse_utils import FlexibleArgumentParser

from inference_patches.errors import SetupError
from inference_patches.hosts.vllm import patching


def _switches(parser: Any) -> set[str]:
    groups = parser._subparsers._group_actions if parser._subparsers else []
    parsers = [parser, *(command for group in groups for command in group.choices.values())]
    return {name for each in parsers for name in each._option_string_actions}


def _load(load: Any, parser: Any, path: str) -> Any:
    """vLLM reads only the locale's encoding, and drops `false`, which leaves the default on."""
    try:
        settings = yaml.safe_load(Path(path).read_bytes()) or {}
        off = [str(key).replace("_", "-") for key, value in settings.items() if value is False]
    except (AttributeError, OSError, yaml.YAMLError) as error:
        raise SetupError(f"--config {path} is no file of `option: value` lines: {error}") from None
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as plain:
        yaml.safe_dump(
            {k: v for k, v in settings.items() if v is not False}, plain, sort_keys=False
        )
        plain.flush()
        words = load(parser, plain.name)
    return words + [word for key in off if (word := f"--no-{key}") in _switches(parser)]


def install() -> None:
    patching.wrap(FlexibleArgumentParser, "load_config_file")(_load)
