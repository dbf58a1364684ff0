"""`inference-patches doctor`."""

import json
import textwrap
from argparse import Namespace

from tabulate import tabulate

from inference_patches.cli import command_line
from inference_patches.errors import printable
from inference_patches.runtime import inventory
from inference_patches.serving import doctor
from inference_patches.serving.doctor.diagnosis import Diagnosis, Finding
from inference_patches.serving.launch import Launch

_STATUSES = {"ok": "ok", "warning": "warning", "fault": "FAULT"}


def describe(finding: Finding) -> str:
    return f"{_STATUSES[finding.status]:8}{finding.check:12} {finding.message}"


def _as_text(diagnosis: Diagnosis, command: Launch | None) -> str:
    parts = ["\n".join(map(describe, diagnosis.findings))]
    if layers := diagnosis.model.get("layers"):
        rows = [
            layer | {key: printable(layer[key]) for key in ("kind", "stored")} for layer in layers
        ]
        parts.append(textwrap.indent(tabulate(rows, headers="keys"), "  "))
    if command:
        parts.append(f"Launch with `inference-patches serve`, or:\n\n{command.shell_line()}")
    elif not diagnosis.faults():
        parts.append("Name a MODEL to get its layout, its memory and the launch command.")
    return "\n\n".join(parts)


def _as_json(diagnosis: Diagnosis, command: Launch | None) -> str:
    document = {
        "ok": not diagnosis.faults(),
        "checks": [finding._asdict() for finding in diagnosis.findings],
        "model": diagnosis.model or None,
        "launch": command
        and {
            "environment": command.environment,
            "arguments": command.shown_arguments(),
            "command": command.shell_line(),
        },
    }
    return json.dumps(document, indent=1)


def run(options: Namespace) -> int:
    imagined = inventory.imagined(options.gpus) if options.gpus is not None else []
    line = command_line.read(options)
    diagnosis, command = doctor.examine(line.model, line.words, imagined, options.speculation)
    print((_as_json if options.json else _as_text)(diagnosis, command))
    return 1 if diagnosis.faults() else 0
