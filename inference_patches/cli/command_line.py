"""What the commands share in finding their model and vLLM's arguments."""

import os
from argparse import Namespace

from inference_patches.errors import SetupError
from inference_patches.serving import arguments, launch
from inference_patches.serving.arguments import CommandLine


def read(options: Namespace) -> CommandLine:
    line = arguments.read(options.arguments)
    if line.model:
        return line._replace(model=os.path.expanduser(line.model))
    for name, values in line.options.items():
        last = str(values[-1]) if isinstance(values, list) and len(values) > 1 else ""
        if (os.path.isdir(last) or "/" in last) and not vars(options).get("demo"):
            # The word is not shown: it may be a key after all.
            raise SetupError(
                f"--{name.replace('_', '-')} takes every word after it, and the last looks like "
                "a model. Put MODEL first, or ask for `--demo random`."
            )
    return line


def for_servers(options: Namespace, usage: str) -> CommandLine:
    """Its words are all those of `serve`."""
    launch.require_plugin()
    if not (line := read(options)).model:
        raise SetupError(f"Name the checkpoint: `{usage} MODEL [vLLM arguments]`.")
    arguments.close_parser()
    ours = [] if options.speculation is None else [f"--speculation={options.speculation}"]
    return line._replace(words=[line.model, *ours, *line.words])
