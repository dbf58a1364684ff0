"""`inference-patches verify`."""

from argparse import Namespace
from collections import Counter

import torch

from inference_patches import suites
from inference_patches.errors import SetupError
from inference_patches.runtime import devices, native
from inference_patches.suites import stream

_OUTCOMES = {True: "ok", False: "FAULT", None: "skipped"}


def _compare_streams(arguments: list[str]) -> int:
    if not arguments:
        raise SetupError("Name the checkpoint to compare: `verify stream MODEL [vLLM arguments]`.")
    digests = set()
    for fusions, sha256, speed in stream.requests(arguments):
        digests.add(sha256)
        print(f"fusions {fusions:4}{sha256}  {speed:.1f} tokens/s", flush=True)
    print("All streams are equal." if len(digests) == 1 else "FAULT: the streams differ.")
    return int(len(digests) != 1)


def run(options: Namespace) -> int:
    if options.suite == "stream":
        return _compare_streams(options.arguments)
    chosen = suites.find("verify", options.suite)
    cards = devices.gpus()
    outcomes: Counter[bool | None] = Counter()
    for device in cards or [torch.device("cpu")]:
        card = devices.describe(device, options.suite or "linear")
        print(f"{device}: {card}, kernels {native.kernel_hash()}")
        with torch.cuda.device(device if cards else -1):
            for name, verify in chosen.items():
                torch.seed()
                for check in verify(device):
                    outcomes[check.passed] += 1
                    print(f"  {_OUTCOMES[check.passed]:8}{name}: {check.case:42} {check.detail}")
    print(f"{outcomes[True]} checks passed, {outcomes[False]} faults, {outcomes[None]} skipped.")
    if not cards:
        print("No GPU found: the references were checked against FP64, and no kernel ran.")
    return 1 if outcomes[False] else 0
