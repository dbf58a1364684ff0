"""What the commands share in finding their model and their release of vLLM."""

import os
import subprocess
import sys
from argparse import Namespace

from inference_patches import releases
from inference_patches.errors import SetupError
from inference_patches.runtime import devices, inventory
from inference_patches.serving import arguments, choice, environment, launch
from inference_patches.serving.arguments import CommandLine


def command_line(options: Namespace, cards: int | None = None) -> CommandLine:
    """`cards` counts imagined ones."""
    if not options.arguments:
        return CommandLine(None, [], {})
    if cards is None:
        inventory.choose_cards()
    line = choice.read(options.arguments, options.release, cards or len(devices.gpus()))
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
    """Its words are all those of `serve`, with the one release of a suite's servers."""
    launch.require_plugin()
    if not (line := command_line(options)).model:
        raise SetupError(f"Name the checkpoint: `{usage} MODEL [vLLM arguments]`.")
    chosen = choice.for_server(line, options.release, inventory.capabilities(), options.speculation)
    arguments.close_parsers()
    print(f"On {chosen}.", file=sys.stderr)
    ours = [f"--vllm={chosen.release.version}"]
    ours += [] if options.speculation is None else [f"--speculation={options.speculation}"]
    return line._replace(words=[line.model, *ours, *line.words])


def rerun_elsewhere(options: Namespace, reason: str | None = None) -> int | None:
    """Runs a suite in its release's environment and returns its status, unless that is this one.

    `reason` is why the suite prefers the older release.
    """
    if not options.release and releases.installed_version() not in releases.BY_VERSION:
        return None
    chosen = choice.for_suite(options.release, len(devices.gpus()), reason)
    if chosen.release is releases.installed():
        print(f"On {chosen}.", file=sys.stderr)
        return None
    python = environment.python(chosen.release)
    return subprocess.call([python, "-m", "inference_patches", *options.words])
