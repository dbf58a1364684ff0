"""Prints the Python whose vLLM has the model in `serve`'s arguments, and installs that."""

import sys
from pathlib import Path

from prepare_host import prepare  # type: ignore[import-not-found]

from inference_patches.checkpoints import files
from inference_patches.checkpoints.selection import Selection
from inference_patches.errors import SetupError
from inference_patches.hosts.vllm import NEWER_VERSION, release
from inference_patches.serving.arguments import given_options, split_model


def needs_the_newer(words: list[str]) -> bool:
    model, arguments = split_model(words)
    if model is None or not files.is_readable(model := str(Path(model).expanduser())):
        return False
    try:
        checkpoint = files.read(
            model, given_options(arguments).get("--revision"), Selection(weights=False)
        )
    except SetupError:  # `serve` explains it
        return False
    return release.is_newer_only(checkpoint.config)


def main(words: list[str]) -> str:
    if not needs_the_newer(words):
        return sys.executable
    if sys.version_info < (3, 11):
        sys.exit(
            f"This model needs vLLM {NEWER_VERSION}, and that Python 3.11 or later. Remove .venv, "
            "and choose another, as in `PYTHON=python3.12 scripts/serve`."
        )
    return str(prepare(f"vllm-{NEWER_VERSION}") / "bin" / "python")


if __name__ == "__main__":
    print(main(sys.argv[1:]))
