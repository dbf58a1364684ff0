"""`inference-patches serve`: runs the doctor's checks, then becomes the `vllm serve` they give."""

import json
import os
import shlex
import sys
from argparse import Namespace

from inference_patches.cli.doctor import describe
from inference_patches.errors import SetupError
from inference_patches.serving import doctor, launch
from inference_patches.serving.arguments import given_options, split_model, without_option
from inference_patches.synthetic import demo

_DEMO_NOTICES = {
    "random": "No MODEL before the options: serving a small Qwen3.8-shaped one.\n"
    "Its words are random. `--demo chat` serves one that talks.",
    "chat": "Serving SmolLM2-135M-Instruct in FP8 and NVFP4. The first start downloads 270 MB.",
}


def _model_and_arguments(words: list[str]) -> tuple[str, list[str]]:
    if (token := given_options(words).get("--hf-token", "")).startswith("hf_"):
        os.environ["HF_TOKEN"] = token  # the checks read a gated model too
    kind = given_options(words).get("--demo")
    model, arguments = split_model(without_option(words, "--demo"))
    if model is not None and kind is None:
        return os.path.expanduser(model), arguments
    if model is not None or kind not in (None, *_DEMO_NOTICES):
        raise SetupError("--demo takes `chat` or `random`, and stands in place of a MODEL.")
    launch.require_plugin()  # the writers need vLLM's dependencies
    print(_DEMO_NOTICES[kind or "random"], flush=True)
    if "--served-model-name" not in given_options(arguments):
        arguments += ["--served-model-name", "demo"]
    return str(demo.demo_checkpoint(kind or "random")), arguments


def _curl(command: launch.Launch) -> str:
    hello = [{"role": "user", "content": "Hello"}]
    body = {"messages": hello, "max_tokens": 32, "reasoning_effort": "none"}
    words = ["curl", f"{command.url()}/v1/chat/completions", "-H", "Content-Type: application/json"]
    if "--api-key" in given_options(command.arguments) or "VLLM_API_KEY" in os.environ:
        words += ["-H", "Authorization: Bearer YOUR_KEY"]
    return shlex.join([*words, "-d", json.dumps(body)])


def run(options: Namespace) -> int:
    diagnosis, command = doctor.examine(*_model_and_arguments(options.arguments))
    for finding in diagnosis.findings:
        if finding.status != "fault":
            print(describe(finding), flush=True)
    if command is None:
        raise SetupError("\n".join(fault.message for fault in diagnosis.faults()))
    os.environ.update(command.environment)

    print(f"\nThis amounts to:\n\n  {command.shell_line()}\n")
    print(f'Once it logs "Application startup complete", try:\n\n  {_curl(command)}\n')
    sys.stdout.flush()
    words = [*launch.vllm_serve(), *command.arguments]
    os.execv(words[0], words)
