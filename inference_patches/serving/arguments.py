"""Reads a command line as vLLM does, by asking its own parser."""

import atexit
import functools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from inference_patches import envs
from inference_patches.errors import SetupError
from inference_patches.serving import environment

Options = Mapping[str, Any]  # by the parser's names, such as max_model_len, with its types


class ArgumentError(SetupError):
    pass


class CommandLine(NamedTuple):
    model: str | None
    words: list[str]  # all but the model
    options: Options  # those that the words give, with those of a --config file


class _Parser:
    """Stays for further lines, as it takes seconds to start."""

    def __init__(self) -> None:
        environment.require_vllm()
        ours = {flag.name for flag in envs.VLLM_FLAGS}
        variables = {name: value for name, value in os.environ.items() if name not in ours}
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.process: Any = subprocess.Popen(
            [sys.executable, "-m", "inference_patches.hosts.vllm.parser"],
            env=variables | {"CUDA_VISIBLE_DEVICES": ""},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            bufsize=0,
        )

    def ask(self, question: str, *details: object) -> Any:
        request = {"question": question, "details": details, "folder": os.getcwd()}
        self.process.stdin.write(json.dumps(request).encode() + b"\n")
        if not (line := self.process.stdout.readline()):
            _parser.cache_clear()
            self._log.seek(0)
            last = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise SetupError(f"vLLM does not load: {last}")
        if "error" in (reply := json.loads(line)):
            cause = " ".join(reply["error"].split()).rstrip(".")
            raise ArgumentError(f"vLLM refuses these arguments: {cause}.")
        return reply


_parser = functools.cache(_Parser)


@atexit.register  # or one that is still importing would outlive a command that is stopped
def close_parser() -> None:
    if _parser.cache_info().currsize:
        with _parser().process as process:
            process.kill()
        _parser.cache_clear()


def knows_model(architectures: Sequence[str], model_type: str) -> dict[str, bool]:
    """Whether vLLM has code of its own for that `architecture`, and for that `model_type`."""
    return dict(_parser().ask("knows_model", architectures, model_type))


def read(words: Sequence[str], is_whole: bool = False) -> CommandLine:
    """`is_whole` says that nothing will be added, so an option that needs another must have it."""
    if len(words) < 2 and not any(word.startswith("-") for word in words):
        return CommandLine(words[0] if words else None, [], {})
    line = CommandLine(**_parser().ask("validate" if is_whole else "read", words))
    if not line.options.get("host", True):
        raise ArgumentError(
            "`host` is empty, which vLLM takes for every interface. Give 127.0.0.1 for this "
            "machine alone, or 0.0.0.0 for the network."
        )
    return line


def words_of(options: Options) -> list[str]:
    words = []
    for name, value in options.items():
        words.append(("--no-" if value is False else "--") + name.replace("_", "-"))
        if isinstance(value, dict):
            words.append(json.dumps(value, separators=(",", ":")))
        elif not isinstance(value, bool):
            words += map(str, value if isinstance(value, list) else [value])
    return words


def spans_machines(options: Options) -> bool:
    return (
        options.get("distributed_executor_backend") == "ray"
        or options.get("nnodes", 1) > 1
        or "data_parallel_address" in options
    )
