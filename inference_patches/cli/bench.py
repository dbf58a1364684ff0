"""`inference-patches bench`."""

from argparse import Namespace
from pathlib import Path

from tabulate import tabulate

from inference_patches import suites
from inference_patches.cli import command_line, output
from inference_patches.errors import SetupError
from inference_patches.runtime import devices, inventory, native


def _take_trace(options: Namespace) -> dict[str, Path]:
    """Out of the arguments of `bench agent`, in which a MODEL may follow it."""
    if options.suite == "agent" and options.arguments:
        path = Path(options.arguments[0]).expanduser()
        if path.suffix in (".json", ".xz") or path.is_file():
            del options.arguments[0]
            if options.speculation is not None and not options.arguments:
                raise SetupError("--speculation goes with a MODEL.")
            return {"path": path}
    return {}


def run(options: Namespace) -> int:
    bench = suites.find("bench", options.suite)[options.suite]
    output.require_writable(options.json)
    trace = _take_trace(options)
    inventory.choose_cards()
    if not (cards := devices.gpus()):
        raise SetupError("bench times kernels and needs a GPU. `verify` runs without one.")
    line = (
        command_line.for_servers(options, f"bench {options.suite}") if options.arguments else None
    )
    report = bench(cards[0], line, **trace) if line else bench(cards[0], **trace)
    device, kernel_hash = devices.describe(cards[0], options.suite), native.kernel_hash()
    print(f"{options.suite} on {device}, kernels {kernel_hash}\n")
    print(tabulate(report.rows, headers="keys", floatfmt=".2f"), "", *report.notes, sep="\n")
    document = {"suite": options.suite, "device": device, "kernel_hash": kernel_hash}
    output.write(options.json, document | {"rows": report.rows})
    return 0
