"""Servers of an owner's checkpoint, as `serve` would start them."""

import contextlib
import secrets
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from inference_patches import envs
from inference_patches.serving import launch
from inference_patches.suites.support import proxy

if TYPE_CHECKING:
    from inference_patches.serving.server import Server

_FUSIONS = (envs.GDN_RMSNORM_ONEPASS, envs.GDN_QPN8_BA_SPLIT, envs.DECODE_FUSED)


@contextlib.contextmanager
def serving(
    arguments: Sequence[str], purpose: str, scratch: Path, environment: Mapping[str, str]
) -> Iterator["Server"]:
    """`arguments` are those of `serve`. Run one such server at a time: each may fill the cards."""
    launch.require_plugin()
    from inference_patches.serving.server import Server  # needs vLLM's dependencies

    print(f"Starting {purpose}, which takes minutes.", file=sys.stderr)
    key = secrets.token_hex()  # given last, it replaces any key in the arguments or a --config file
    command = [sys.executable, "-m", "inference_patches", "serve", *arguments, f"--api-key={key}"]
    variables = {**environment, "VLLM_API_KEY": key}
    with Server(command, variables, scratch / "log", Path.cwd()) as server:
        yield server.wait_until_ready()


def serving_with_fusions(
    arguments: Sequence[str],
    fusions: str,
    scratch: Path,
    environment: Mapping[str, str] | None = None,
) -> contextlib.AbstractContextManager["Server"]:
    """`fusions` is on or off. With no cached prefix, each request does all its work anew."""
    flags = {flag.name: fusions for flag in _FUSIONS} | dict(environment or {})
    words = [*arguments, proxy.COLD]
    return serving(words, f"with the fusions {fusions}", scratch, flags)
