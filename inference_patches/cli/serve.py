"""`inference-patches serve`: says what it is about to run, then becomes that `vllm serve`."""

import json
import os
import shlex
import sys
from argparse import Namespace
from pathlib import Path

import torch

from inference_patches import envs
from inference_patches.checkpoints import files
from inference_patches.checkpoints.demo import demo_checkpoint
from inference_patches.hosts.vllm import launch
from inference_patches.hosts.vllm.arguments import given_options, split_model
from inference_patches.runtime import devices


def _checked(model: str, arguments: list[str]) -> str:
    path = Path(model).expanduser()
    is_local = path.exists() or model.startswith(("/", ".", "~")) or model.count("/") > 1
    if not is_local:
        return model
    if not path.is_file():
        files.check_config(path)
        if given_options(arguments).get("--load-format", "auto") in ("auto", "safetensors"):
            files.check_shards(path)
    return str(path)


def _curl(command: launch.Launch) -> str:
    body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 32}
    words = ["curl", f"{command.url()}/v1/chat/completions", "-H", "Content-Type: application/json"]
    if "--api-key" in given_options(command.arguments) or "VLLM_API_KEY" in os.environ:
        words += ["-H", "Authorization: Bearer YOUR_KEY"]
    return shlex.join([*words, "-d", json.dumps(body)])


def run(options: Namespace) -> int:
    launch.require_plugin()
    model, arguments = split_model(options.arguments)
    if model is None:
        print("No MODEL before the options: serving a small Qwen3.8-shaped one.")
        print("Its words are random.")
        model = str(demo_checkpoint())
        if "--served-model-name" not in given_options(arguments):
            arguments += ["--served-model-name", "demo"]
    gpus = [torch.cuda.get_device_capability(device) for device in devices.gpus()]
    command = launch.plan(_checked(model, arguments), arguments, gpus)
    os.environ.update(command.environment)
    envs.requested_routes()  # flags that conflict stop here, before vLLM's slow import

    print(*command.notes, "This amounts to:", f"\n  {command.shell_line()}\n", sep="\n")
    print(f'Once it logs "Application startup complete", try:\n\n  {_curl(command)}\n')
    sys.stdout.flush()
    words = [*launch.vllm_serve(), *command.arguments]
    os.execv(words[0], words)
