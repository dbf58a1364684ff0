"""`inference-patches report`."""

import datetime
import os
import platform
import sys
from argparse import Namespace
from importlib import metadata
from typing import Any

from inference_patches import secret_options
from inference_patches.checkpoints import files
from inference_patches.cli import command_line, output
from inference_patches.errors import SetupError
from inference_patches.reporting import page, privacy, steps
from inference_patches.reporting.steps import Outcome, Step
from inference_patches.runtime import devices
from inference_patches.serving import arguments
from inference_patches.serving.arguments import CommandLine

_MINUTE = 60


def _steps(options: Namespace, line: CommandLine) -> list[Step]:
    host = [f"--vllm={options.vllm}"] if options.vllm else []
    model = [line.model, *line.words, *host] if line.model else host
    choice = [f"--speculation={options.speculation}"] if options.speculation else []
    planned = [
        Step("doctor", ["doctor", *model, *choice], 15 * _MINUTE, prints_json=True),  # may install
        Step("verify", ["verify", *host], 5 * _MINUTE * max(1, len(devices.gpus()))),
        *(
            Step(f"bench {suite}", ["bench", suite, *host], 6 * _MINUTE)
            for suite in ("linear", "decode", "attention")
        ),
    ]
    if line.model:
        planned.append(Step("verify range", ["verify", "range", *model], 30 * _MINUTE))
        rounds = ["bench", "round", *model, *(choice or ["--speculation=mtp"])]
        planned.append(Step("bench round", rounds, 30 * _MINUTE))
    return planned


def _scrubber(options: Namespace, line: CommandLine) -> privacy.Scrubber:
    secrets = [os.environ.get("VLLM_API_KEY", "")]
    for given in map(line.options.get, secret_options.NAMES):
        secrets += [
            key for key in (given if isinstance(given, list) else [given]) if isinstance(key, str)
        ]
    drafter = (options.speculation or "").partition(":")[2]
    folders = {str(line.model): "MODEL"} if line.model and files.is_local(line.model) else {}
    return privacy.Scrubber(
        secrets, folders | ({drafter: "<path>"} if os.path.isdir(drafter) else {})
    )


def _outcome(step: Step) -> Outcome:
    if step.words[0] == "bench" and not devices.gpus():
        return Outcome("skipped", message="There is no GPU.")
    outcome = steps.run(step)
    if step.name == "doctor" and outcome.result:
        del outcome.result["launch"]  # which is all paths
    return outcome


def run(options: Namespace) -> int:
    page_file, json_file = options.output, options.output.with_suffix(".json")
    if page_file == json_file:
        raise SetupError("--output names the page, such as report.md. Its JSON goes beside it.")
    for file in (page_file, json_file):
        output.require_writable(file, "--output")
    line = command_line.read(options)
    arguments.close_parser()
    if line.words and not line.model:
        raise SetupError("vLLM's arguments go with a MODEL: `report MODEL [vLLM arguments]`.")
    scrubber, planned = _scrubber(options, line), _steps(options, line)
    report: dict[str, Any] = {
        "version": metadata.version("inference-patches"),
        "date": datetime.date.today().isoformat(),
        "system": f"{platform.system()} {platform.release()}, {os.cpu_count()} CPUs",
        "model": line.model and scrubber.text(line.model),
        "steps": {},
    }
    for number, step in enumerate(planned, 1):
        print(f"[{number}/{len(planned)}] {step.name} ... ", end="", file=sys.stderr, flush=True)
        outcome = _outcome(step)
        print(f"{outcome.status}, {outcome.seconds} s", file=sys.stderr)
        report["steps"][step.name] = scrubber.prose_of(outcome._asdict())
        output.write(json_file, report)  # after each step, so that Ctrl-C leaves what is done
        page_file.write_text(page.render(report), encoding="utf-8")
    print(f"Wrote {page_file} and {json_file}. Nothing was sent: attach them to an issue.")
    return int(any(step["status"] not in ("ok", "skipped") for step in report["steps"].values()))
