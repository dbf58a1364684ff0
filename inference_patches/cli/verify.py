"""`inference-patches verify`."""

from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from tabulate import tabulate

from inference_patches import suites
from inference_patches.cli import command_line, output
from inference_patches.runtime import devices, native
from inference_patches.serving.arguments import CommandLine
from inference_patches.suites import headroom, stream

Document = dict[str, Any]  # for --json
_STATUSES = {True: "ok", False: "fault", None: "skipped"}


def _compare_streams(line: CommandLine) -> Document:
    streams, digests = [], defaultdict(set)
    for request in stream.requests(line):
        feature, setting, sha256, speed = request
        print(f"{feature} {setting:4}{sha256}  {speed:.1f} tokens/s", flush=True)
        streams.append(request._asdict())
        digests[feature].add(sha256)
    for feature, found in digests.items():
        verdict = "FAULT: the streams differ" if len(found) > 1 else "All streams are equal"
        print(f"{verdict} with {feature} on and off.")
    return {"ok": all(len(found) == 1 for found in digests.values()), "streams": streams}


def _show_range(line: CommandLine) -> Document:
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
    else:
        times = headroom.LIMIT / value
        print(f"\nNothing overflowed. Layer {layer} has the least headroom: {times:,.1f}x.")
    if all(peak.layer != headroom.VISION for peak in peaks):
        print("No image was sent, since this server takes none.")
    layers = [
        {"layer": name, "largest": peak if peak <= headroom.LIMIT else None, "where": where}
        for name, peak, where in peaks
    ]
    return {"ok": value <= headroom.LIMIT, "layers": layers}


def _checks(chosen: Mapping[str, Callable[..., Any]], suite: str | None) -> Iterator[Document]:
    cards = devices.gpus()
    for device in cards or [torch.device("cpu")]:
        card = devices.describe(device, suite or "linear")
        print(f"{device}: {card}, kernels {native.kernel_hash()}")
        with torch.cuda.device(device if cards else -1):
            for name, verify in chosen.items():
                torch.seed()
                for case, passed, detail in verify(device):
                    status = _STATUSES[passed]
                    print(f"  {status.replace('fault', 'FAULT'):8}{name}: {case:42} {detail}")
                    place = {"device": str(device), "suite": name, "case": case}
                    yield place | {"status": status, "detail": detail}


def _check_operators(chosen: Mapping[str, Callable[..., Any]], suite: str | None) -> Document:
    checks = list(_checks(chosen, suite))
    counts = Counter((check["suite"], check["status"]) for check in checks)
    summary: list[Document] = [
        {"suite": name} | {status: counts[name, status] for status in _STATUSES.values()}
        for name in chosen
    ]
    passed, faults, skipped = (sum(row[status] for row in summary) for status in _STATUSES.values())
    print("", tabulate(summary, headers="keys"), "", sep="\n")
    print(f"{passed} checks passed, {faults} faults, {skipped} skipped.")
    if not devices.gpus():
        print("No GPU found: the references were checked against FP64, and no kernel ran.")
    return {"ok": not faults, "summary": summary, "checks": checks}


def run(options: Namespace) -> int:
    output.require_writable(options.json)
    if on_a_model := {"range": _show_range, "stream": _compare_streams}.get(options.suite):
        document = on_a_model(command_line.for_servers(options, f"verify {options.suite}"))
    else:
        chosen = suites.find("verify", options.suite)
        document = _check_operators(chosen, options.suite)
    output.write(options.json, {"kernel_hash": native.kernel_hash(), **document})
    return 0 if document["ok"] else 1
