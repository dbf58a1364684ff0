"""`inference-patches serve`: runs the doctor's checks, then becomes the `vllm serve` they give."""

import functools
import json
import os
import shlex
import sys
from argparse import Namespace
from typing import NoReturn

from inference_patches.checkpoints import download, files, selection
from inference_patches.cli import command_line
from inference_patches.cli.doctor import describe
from inference_patches.errors import SetupError
from inference_patches.runtime import address, signals
from inference_patches.serving import arguments, doctor, launch
from inference_patches.synthetic import demo

_DEMO_NOTICES = {
    "random": "No MODEL: serving a small Qwen3.8-shaped one.\n"
    "Its words are random. `--demo chat` serves one that talks.",
    "chat": "Serving SmolLM2-135M-Instruct in FP8 and NVFP4. The first start downloads 270 MB.",
}


def _model_and_words(line: arguments.CommandLine, kind: str | None) -> tuple[str, list[str]]:
    if line.model and kind is None:
        return line.model, line.words
    if line.model or kind not in (None, *_DEMO_NOTICES):
        raise SetupError("--demo takes `chat` or `random`, and stands in place of a MODEL.")
    launch.require_plugin()  # the writers need vLLM's dependencies
    print(_DEMO_NOTICES[kind or "random"], flush=True)
    words = [] if "served_model_name" in line.options else ["--served-model-name", "demo"]
    if kind == "chat" and not {"generation_config", "override_generation_config"} & {*line.options}:
        # It names no temperature, and at vLLM's 1.0 so small a model talks nonsense.
        words += ["--override-generation-config", '{"temperature": 0.2}']
    return str(demo.demo_checkpoint(kind or "random")), line.words + words


def _curl(command: launch.Launch) -> str:
    hello = [{"role": "user", "content": "Hello"}]
    body = {"messages": hello, "max_tokens": 32, "reasoning_effort": "none"}
    words = ["curl", f"{command.url()}/v1/chat/completions", "-H", "Content-Type: application/json"]
    if socket := command.options.get("uds"):
        words += ["--unix-socket", socket]
    if address.has_key(command.options):
        words += ["-H", "Authorization: Bearer YOUR_KEY"]
    return shlex.join([*words, "-d", json.dumps(body)])


def _download(model: str, given: arguments.Options) -> bool:
    """The weights of whichever of the model and its drafter has a hub name. True if any came."""
    chosen, speculation = selection.of_options(model, given), selection.speculation_of(given)
    revisions = {model: given.get("revision")}
    if speculation.get("model") and speculation.get("method") == "dflash":
        revisions[speculation["model"]] = speculation.get("revision")
    fetched = [
        download.complete(name, files.folder_of(name, revision, chosen))
        for name, revision in revisions.items()
        if chosen.weights and files.is_readable(name) and not files.is_local(name)
    ]
    return any(fetched)


def _become(program: str, words: list[str]) -> NoReturn:
    arguments.close_parser()
    sys.stdout.flush()
    signals.hold()
    os.execv(program, [program, "serve", *words])


def run(options: Namespace) -> int:
    if any(word.startswith("--help=") for word in options.arguments):
        _become(launch.vllm_program(), options.arguments)
    line = command_line.read(options)
    with address.claimed({"host": address.LOOPBACK, **line.options}):
        _serve(options, *_model_and_words(line, options.demo))


def _serve(options: Namespace, model: str, words: list[str]) -> NoReturn:
    examine = functools.partial(doctor.examine, model, words, (), options.speculation)
    diagnosis, command = examine()  # from the headers, so that a fault costs no download
    if command and _download(model, command.options):
        diagnosis, command = examine()
    for finding in diagnosis.findings:
        if finding.status != "fault":
            print(describe(finding), flush=True)
    if command is None:
        raise SetupError("\n".join(fault.message for fault in diagnosis.faults()))
    os.environ.update(command.environment)

    print(f"\nThis amounts to:\n\n  {command.shell_line()}\n")
    page = "" if command.options.get("uds") else f"open {command.url()}/ or "
    print(f'Loading takes minutes. Once it says "Ready.", {page}try:\n\n  {_curl(command)}\n')
    _become(command.program, command.arguments)
