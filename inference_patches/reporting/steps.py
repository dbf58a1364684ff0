"""Runs a command of ours in its own process, so that a crash or a hang costs only that step."""

import contextlib
import json
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil

COMMAND = [sys.executable, "-m", "inference_patches"]
_TIDYING_SECONDS = 30
_LAST_LINES = 3


class Step(NamedTuple):
    name: str
    words: Sequence[str]
    limit_seconds: float
    prints_json: bool = False  # where the others write it to the file of --json


class Outcome(NamedTuple):
    status: str  # ok, fault, failed, timed out or skipped
    seconds: int = 0
    message: str = ""  # why there is no result
    result: Any = None


def _end(process: "subprocess.Popen[bytes]") -> None:
    """With whatever it started. First as Ctrl-C would, so that it removes its files."""
    family = [leader := psutil.Process(process.pid), *leader.children(recursive=True)]
    process.send_signal(signal.SIGINT)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_TIDYING_SECONDS)
    for member in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()


def run(step: Step) -> Outcome:
    started = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="inference-patches-") as scratch:
        printed, errors, written = (Path(scratch, name) for name in ("out", "errors", "json"))
        words = [*step.words, "--json" if step.prints_json else f"--json={written}"]
        with printed.open("wb") as out, errors.open("wb") as err:
            process = subprocess.Popen(
                [*COMMAND, *words],
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )
        try:
            status = process.wait(step.limit_seconds)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            if process.poll() is None:
                _end(process)
        seconds = round(time.monotonic() - started)
        if status in (0, 1):
            with contextlib.suppress(OSError, ValueError):  # a traceback has status 1 too
                result = json.loads((printed if step.prints_json else written).read_bytes())
                return Outcome("fault" if status else "ok", seconds, result=result)
        said = errors if status is not None and errors.stat().st_size else printed
        last = " ".join(said.read_text(errors="replace").strip().splitlines()[-_LAST_LINES:])
    if status is None:
        return Outcome("timed out", seconds, f"It hung, or is slow here. Its last words: {last}")
    ending = f"signal {-status}" if status < 0 else f"status {status}"
    return Outcome("failed", seconds, f"It ended with {ending}: {last}")
