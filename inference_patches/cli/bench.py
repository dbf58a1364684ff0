"""`inference-patches bench`."""

import json
from argparse import Namespace

from tabulate import tabulate

from inference_patches import suites
from inference_patches.errors import SetupError
from inference_patches.runtime import devices, native
from inference_patches.serving.arguments import split_model


def run(options: Namespace) -> int:
    bench = suites.find("bench", options.suite)[options.suite]
    if options.json and (options.json.is_dir() or not options.json.parent.is_dir()):
        raise SetupError(f"--json {options.json} is not a file in an existing folder.")
    if options.arguments and split_model(options.arguments)[0] is None:
        raise SetupError("vLLM's arguments need a checkpoint: `bench token MODEL [arguments]`.")
    if not (cards := devices.gpus()):
        raise SetupError("bench times kernels and needs a GPU. `verify` runs without one.")

    report = bench(cards[0], options.arguments) if options.arguments else bench(cards[0])
    device, kernel_hash = devices.describe(cards[0], options.suite), native.kernel_hash()
    print(f"{options.suite} on {device}, kernels {kernel_hash}\n")
    print(tabulate(report.rows, headers="keys", floatfmt=".2f"), "", *report.notes, sep="\n")
    if options.json:
        document = {"suite": options.suite, "device": device, "kernel_hash": kernel_hash}
        options.json.write_text(json.dumps(document | {"rows": report.rows}, indent=1) + "\n")
    return 0
