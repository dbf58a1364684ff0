"""Reads just enough of a `vllm serve` command line to leave the user's own choices alone."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from inference_patches.errors import SetupError

_LONG_NAMES = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-n": "--nnodes",
}


def _option_name(typed: str) -> str:
    return _LONG_NAMES.get(typed, typed.replace("_", "-"))


def given_options(arguments: Sequence[str]) -> dict[str, str]:
    """Each option by its long name, with the word that follows it. Includes a --config file's."""
    options = {}
    for word, following in itertools.zip_longest(arguments, arguments[1:], fillvalue=""):
        if word.startswith("-"):
            name, equals, value = word.partition("=")
            options[_option_name(name)] = value if equals else following
    if "--config" not in options:
        return options
    import yaml  # comes with vLLM, which the kernel suites can do without

    try:
        settings = dict(yaml.safe_load(Path(options["--config"]).read_bytes()) or {})
    except (OSError, TypeError, ValueError, yaml.YAMLError) as error:
        raise SetupError(f"--config {options['--config']} cannot be read: {error}") from error
    return {_option_name(f"--{key}"): str(value) for key, value in settings.items()} | options


def split_model(arguments: Sequence[str]) -> tuple[str | None, list[str]]:
    """The model, if one is named in any of vLLM's ways, and the other arguments."""
    rest = list(arguments)
    if rest and not rest[0].startswith("-"):
        return rest[0], rest[1:]
    model = given_options(rest).get("--model")
    for at, word in enumerate(rest):
        if word.partition("=")[0] == "--model":
            del rest[at : at + (1 if "=" in word else 2)]
            break
    return model, rest
