"""The `inference-patches` command."""

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from inference_patches import secret_options, vllm_version
from inference_patches.cli import client_options
from inference_patches.errors import SetupError
from inference_patches.runtime import signals

_WITH_VLLM_ARGUMENTS = {
    *(("serve", None), ("doctor", None), ("report", None)),
    *(("verify", "stream"), ("verify", "range"), ("bench", "token"), ("bench", "round")),
    ("bench", "agent"),
}
_COMMON_OPTIONS = """\
common vLLM arguments (--help=all has the rest, and --help=WORD searches):
  --port N              default: 8000
  --host 0.0.0.0        serve other machines too; needs a key
  --api-key KEY         or better VLLM_API_KEY, which `ps` does not show
  --served-model-name NAME
                        the name that clients see
  --max-model-len N     the context; default: all that fits
  --kv-cache-dtype fp8_e4m3
                        twice the context, from a cache of 8 bits
  --language-model-only no images, and more context
  --max-num-seqs N      how many requests run at once
  -tp N                 how many cards to use; default: all that can be
  --default-chat-template-kwargs.reasoning_effort EFFORT
                        for requests that name none, such as low or medium
  --config FILE         these options, in YAML
"""


class _KeepingLines(argparse.HelpFormatter):
    """Wraps a description, and leaves a table as it is."""

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        return text if "\n" in text else super()._fill_text(text, width, indent)


def _require_our_vllm(version: str) -> None:
    if version != vllm_version.VERSION:
        raise argparse.ArgumentTypeError(f"only {vllm_version.NAME} serves. Drop the option.")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="inference-patches",
        description="FP8, NVFP4 and INT4 inference on V100s, on stock vLLM.",
    )
    parser.add_argument("--version", action="version", version=metadata.version(parser.prog))
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, purpose: str, usage: str | None = None) -> argparse.ArgumentParser:
        # No abbreviations, which could take an argument that is vLLM's.
        added = commands.add_parser(
            name, help=purpose, description=purpose, usage=usage, allow_abbrev=False
        )
        if usage:
            added.add_argument("--vllm", type=_require_our_vllm, help=argparse.SUPPRESS)
            added.add_argument(
                "--speculation",
                metavar="CHOICE",
                help="off, mtp[:N] or dflash2[:MODEL]; default: mtp, where there is a draft layer",
            )
            added.add_argument("--model", help=argparse.SUPPRESS)  # vLLM's other way to name it
        return added

    serve = command(
        "serve",
        "Serve MODEL, a folder or hub name, with the doctor's settings; without one, a small "
        "random model. Other arguments go to `vllm serve`, and win over those settings.",
        usage="inference-patches serve [MODEL | --demo chat] [--speculation CHOICE] "
        "[vLLM arguments]",
    )
    serve.epilog, serve.formatter_class = _COMMON_OPTIONS, _KeepingLines
    serve.add_argument("--demo", metavar="chat", help="serve a small model that talks")
    client_options.add_commands(command)
    doctor = command(
        "doctor",
        "Check this machine and MODEL, a folder or hub name, and print a launch command.",
        usage="inference-patches doctor [MODEL] [--gpus NxGB] [--json] [--speculation CHOICE] "
        "[vLLM arguments]",
    )
    doctor.add_argument(
        "--gpus", metavar="NxGB", help="plan for other V100s, such as 4x16, 4x16:pairs or 2x32:pcie"
    )
    doctor.add_argument("--json", action="store_true", help="print JSON")
    command("kernels", "List the installed sm_70 kernels. Needs no GPU.")
    verify = command(
        "verify",
        "Check the operators on every visible card, with no model. `verify stream` compares a "
        "MODEL's sampled output with the fusions on and off, and speculation with plain "
        "decoding. `verify range` shows how near its activations come to FP16's limit.",
        usage="inference-patches verify [SUITE | {stream,range} MODEL [vLLM arguments]] "
        "[--json FILE]",
    )
    verify.add_argument("suite", nargs="?", metavar="SUITE", help="such as linear; default: all")
    verify.add_argument("--json", type=Path, metavar="FILE", help="also write the results to FILE")
    bench = command(
        "bench",
        "Time a suite on the first visible card, beside its baselines. `bench token MODEL` times "
        "your checkpoint as `serve` would run it, with the fusions on and off, and `bench round "
        "MODEL` with each kind of speculation. `bench agent` replays a coding agent's turns.",
        usage="inference-patches bench {SUITE | {token,round} MODEL | agent [TRACE] [MODEL]} "
        "[vLLM arguments] [--json FILE]",
    )
    bench.add_argument(
        "suite",
        metavar="SUITE",
        help="linear, gdn, decode, attention, moe, token, round, agent, context, hc or dsv4",
    )
    bench.add_argument("--json", type=Path, metavar="FILE", help="also write the rows to FILE")
    report = command(
        "report",
        "Run the checks and the main benchmarks, with a MODEL its own too, and write one page to "
        "share. It holds no path, host name or key, and nothing is sent.",
        usage="inference-patches report [MODEL [vLLM arguments]] [--output FILE]",
    )
    report.add_argument(
        "--output",
        type=Path,
        default=Path("inference-patches-report.md"),
        metavar="FILE",
        help="the page; its JSON goes beside it. Default: %(default)s",
    )
    return parser


def _parse(words: list[str]) -> argparse.Namespace:
    """What is not ours becomes `arguments`, for vLLM's parser."""
    parser = _parser()
    if words[:1] == ["launch"]:
        return client_options.parse_launch(parser, words)
    topics = [word for word in words if word.startswith("--help=")]  # of vLLM's help
    options, rest = parser.parse_known_args([word for word in words if word not in topics])
    named = [options.model] if getattr(options, "model", None) else []
    options.words, options.arguments = words, named + rest + topics
    purpose = options.command, getattr(options, "suite", None)
    if getattr(options, "speculation", None) is not None and not (
        purpose in _WITH_VLLM_ARGUMENTS and (options.arguments or purpose[1] is None)
    ):
        parser.error("--speculation goes with a MODEL")
    if options.arguments and purpose not in _WITH_VLLM_ARGUMENTS:
        parser.error(
            f"unrecognized arguments: {secret_options.describe_unknown(options.arguments)}"
        )
    return options


def main(argv: Sequence[str] | None = None) -> int:
    options = _parse(list(sys.argv[1:] if argv is None else argv))
    if argv is None and options.command != "launch":  # whose agent runs the user's own programs
        # Or each `python -m` below us, vLLM's too, would run a yaml.py of the current folder.
        os.environ["PYTHONSAFEPATH"] = "1"
        signals.interrupt_on_stop()
    try:
        # Imported late: `kernels` and `--help` work without torch.
        return int(importlib.import_module(f"{__name__}.{options.command}").run(options))
    except SetupError as error:
        message = str(error)
    except ModuleNotFoundError as error:
        message = f"{options.command} needs {error.name}: install this package's `vllm` extra."
    except BrokenPipeError:  # as in `status --watch | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        # A server that is told to stop has done its job. A check that is stopped has not passed.
        return 0 if options.command == "serve" else 128 + [*signals.received, signal.SIGINT][0]
    print(f"inference-patches: {message}", file=sys.stderr)
    return 2
