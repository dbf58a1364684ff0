"""The `inference-patches` command."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from inference_patches.errors import SetupError


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="inference-patches", description="FP8 and NVFP4 inference on V100s, on stock vLLM."
    )
    parser.add_argument("--version", action="version", version=metadata.version(parser.prog))
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, purpose: str, usage: str | None = None) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=purpose, description=purpose, usage=usage)

    command(
        "serve",
        "Serve MODEL, a folder or hub name, with the doctor's settings; without one, a small "
        "random model, or with `--demo chat` a small one that talks. Other arguments go to "
        "`vllm serve`, and win over those settings.",
        usage="inference-patches serve [MODEL | --demo chat] [vLLM arguments]",
    )
    doctor = command("doctor", "Check this machine and a checkpoint, and print a launch command.")
    doctor.add_argument("model", nargs="?", metavar="MODEL", help="a folder or hub name")
    doctor.add_argument("--gpus", metavar="NxGB", help="plan for V100s such as 4x16 instead")
    doctor.add_argument("--json", action="store_true", help="print JSON")
    command("kernels", "List the installed sm_70 kernels. Needs no GPU.")
    verify = command(
        "verify",
        "Check the operators on every visible card, with no model. `verify stream` compares a "
        "MODEL's sampled output with the fusions on and off, and `verify range` shows how near "
        "its activations come to FP16's limit.",
        usage="inference-patches verify [SUITE | {stream,range} MODEL [vLLM arguments]]",
    )
    verify.add_argument("suite", nargs="?", metavar="SUITE", help="such as linear; default: all")
    bench = command(
        "bench",
        "Time a suite on the first visible card, beside its peers. `bench token MODEL` times your "
        "checkpoint as `serve` would run it, with the fusions on and off.",
        usage="inference-patches bench {SUITE | token MODEL [vLLM arguments]} [--json FILE]",
    )
    bench.set_defaults(arguments=[])
    bench.add_argument(
        "suite",
        metavar="SUITE",
        help="linear, gdn, decode, attention, moe, token, context, hc or dsv4",
    )
    bench.add_argument("--json", type=Path, metavar="FILE", help="also write the rows to FILE")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    asks_for_help = {"-h", "--help"} & set(words)
    # After these commands, the rest is vLLM's to parse.
    if words[:1] == ["serve"] and not asks_for_help:
        options = argparse.Namespace(command="serve", arguments=words[1:])
    elif words[:2] in (["verify", "stream"], ["verify", "range"]) and not asks_for_help:
        options = argparse.Namespace(command="verify", suite=words[1], arguments=words[2:])
    elif words[:2] == ["bench", "token"]:
        options, rest = _parser().parse_known_args(words)
        options.arguments = rest
    else:
        options = _parser().parse_args(words)
    try:
        # Imported late: `kernels` and `--help` work without torch.
        return int(importlib.import_module(f"{__name__}.{options.command}").run(options))
    except SetupError as error:
        message = str(error)
    except ModuleNotFoundError as error:
        message = f"{options.command} needs {error.name}: install this package's `vllm` extra."
    except KeyboardInterrupt:
        return 130
    print(f"inference-patches: {message}", file=sys.stderr)
    return 2
