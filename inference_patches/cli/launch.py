"""`inference-patches launch`: becomes a coding agent that talks to the running server."""

import os
import shutil
import signal
from argparse import Namespace

from inference_patches.client import agents
from inference_patches.client.connection import Connection
from inference_patches.errors import SetupError


def run(options: Namespace) -> int:
    server = Connection(options.url, options.api_key)
    status = server.status()
    target = agents.Target(server.url, status["model"], status["context"], bool(status["images"]))
    settings = agents.settings(options.agent, target, os.environ)
    if options.print:
        print(settings.shell_line(options.arguments))
        return 0
    if not (program := shutil.which(settings.program)):
        raise SetupError(
            f"`{settings.program}` is not on the PATH. Install it, as with "
            f"`npm install -g {settings.package}`."
        )
    words = [program, *settings.arguments, *options.arguments]
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, which a child inherits
    os.execve(program, words, os.environ | settings.environment(server.key))
