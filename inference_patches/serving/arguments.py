"""Reads just enough of a `vllm serve` command line to leave the user's own choices alone."""

import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from inference_patches.errors import SetupError

_LONG_NAMES = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-n": "--nnodes",
    "-sc": "--speculative-config",
    "-q": "--quantization",
}


def _option_name(typed: str) -> str:
    name = typed.partition(".")[0]  # vLLM takes --speculative-config.method
    return _LONG_NAMES.get(name, name.replace("_", "-"))


def _with_switches(options: dict[str, str]) -> dict[str, str]:
    """--no-X counts as --X false."""
    negated = [name.replace("--no-", "--", 1) for name in options if name.startswith("--no-")]
    return options | dict.fromkeys(negated, "false")


def given_options(arguments: Sequence[str]) -> dict[str, str]:
    """Each option by its long name, with the word that follows it. Includes a --config file's."""
    options: dict[str, str] = {}
    for word, following in itertools.zip_longest(arguments, arguments[1:], fillvalue=""):
        if word.startswith("-"):
            name, equals, value = word.partition("=")
            earlier = options.get(_option_name(name), "") if "." in name else ""
            options[_option_name(name)] = earlier + (value if equals else following)
    if "--config" not in options:
        return _with_switches(options)
    import yaml  # comes with vLLM, which the kernel suites can do without

    try:
        settings = dict(yaml.safe_load(Path(options["--config"]).read_bytes()) or {})
    except (OSError, TypeError, ValueError, yaml.YAMLError) as error:
        raise SetupError(f"--config {options['--config']} cannot be read: {error}") from error
    saved = {_option_name(f"--{key}"): str(value) for key, value in settings.items()}
    return _with_switches(saved | options)


def is_on(options: Mapping[str, str], switch: str, default: bool = False) -> bool:
    return options[switch].lower() != "false" if switch in options else default


def count(options: Mapping[str, str], name: str) -> int | None:
    """None if the option is absent or no number, which vLLM explains. 32k is 32,000, 32K 32,768."""
    if not (typed := re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM]?)", options.get(name, ""))):
        return None
    return int(float(typed[1]) * {"": 1, "k": 1000, "K": 2**10, "m": 10**6, "M": 2**20}[typed[2]])


def spans_machines(options: Mapping[str, str]) -> bool:
    return options.get("--distributed-executor-backend") == "ray" or any(
        option in options for option in ("--nnodes", "--data-parallel-address")
    )


def without_option(arguments: Sequence[str], name: str) -> list[str]:
    """Less the option and its value."""
    rest = list(arguments)
    for at, word in enumerate(rest):
        if word.partition("=")[0] == name:
            del rest[at : at + (1 if "=" in word else 2)]
            break
    return rest


def split_model(arguments: Sequence[str]) -> tuple[str | None, list[str]]:
    """The model, if one is named in any of vLLM's ways, and the other arguments."""
    if arguments and not arguments[0].startswith("-"):
        return arguments[0], list(arguments[1:])
    return given_options(arguments).get("--model"), without_option(arguments, "--model")
