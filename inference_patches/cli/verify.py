"""`inference-patches verify`."""

from argparse import Namespace
from collections import Counter

import torch

from inference_patches import suites
from inference_patches.runtime import devices, native

_OUTCOMES = {True: "ok", False: "FAULT", None: "skipped"}


def run(options: Namespace) -> int:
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
