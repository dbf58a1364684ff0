"""`inference-patches verify`."""

from argparse import Namespace
from collections import Counter, defaultdict

import torch
from tabulate import tabulate

from inference_patches import suites
from inference_patches.cli import release
from inference_patches.runtime import devices, native
from inference_patches.serving.arguments import CommandLine
from inference_patches.suites import headroom, stream

_OUTCOMES = {True: "ok", False: "FAULT", None: "skipped"}


def _compare_streams(line: CommandLine) -> int:
    digests = defaultdict(set)
    for feature, setting, sha256, speed in stream.requests(line):
        digests[feature].add(sha256)
        print(f"{feature} {setting:4}{sha256}  {speed:.1f} tokens/s", flush=True)
    for feature, found in digests.items():
        verdict = "FAULT: the streams differ" if len(found) > 1 else "All streams are equal"
        print(f"{verdict} with {feature} on and off.")
    return int(any(len(found) > 1 for found in digests.values()))


def _show_range(line: CommandLine) -> int:
    peaks = headroom.measure(line)
    rows = [
        (layer, f"{value:,.1f}", f"{value / headroom.LIMIT:.2%}", place)
        if value <= headroom.LIMIT
        else (layer, "overflow", "", place)
        for layer, value, place in peaks
    ]
    headers = "layer", "largest", f"of {headroom.LIMIT:,.0f}", "where"
    print(tabulate(rows, headers, disable_numparse=True, colalign=["right"] * 3))
    layer, value, place = max(peaks, key=lambda peak: peak.value)
    if value > headroom.LIMIT:
        print(f"\nFAULT: layer {layer} overflows FP16 first, at {place}. Take another checkpoint.")
        return 1
    times = headroom.LIMIT / value
    print(f"\nNothing overflowed. Layer {layer} has the least headroom: {times:,.1f}x.")
    return 0


def run(options: Namespace) -> int:
    if options.suite == "range":
        return _show_range(release.for_servers(options, "verify range"))
    if options.suite == "stream":
        return _compare_streams(release.for_servers(options, "verify stream"))
    chosen = suites.find("verify", options.suite)
    # Only the GDN suite runs code of vLLM's.
    if (options.release or "gdn" in chosen) and (
        status := release.rerun_elsewhere(options)
    ) is not None:
        return status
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
