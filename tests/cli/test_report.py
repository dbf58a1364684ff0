import json
import os
import socket
import sys

import psutil
import pytest
from markdown_it import MarkdownIt

from inference_patches.cli import main
from inference_patches.reporting import estimates, page, privacy, steps
from inference_patches.reporting.steps import Step
from inference_patches.suites.linear import LAYERS
from tests.support import served

# Stands for the other commands. Its first word says how it ends.
MOCK = """
import os, signal, subprocess, sys, time
kind, file = sys.argv[1], sys.argv[-1].removeprefix("--json=")
print("last words", flush=True)
if kind == "hangs":
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    print(child.pid, flush=True)
    child.wait()
if kind == "crashes":
    os.kill(os.getpid(), signal.SIGKILL)
if kind == "raises":
    raise OSError("the cause")
open(file, "w").write('{"ok": false}')
sys.exit(1)
"""


@pytest.mark.parametrize(
    ("kind", "status", "message"),
    [
        ("crashes", "failed", "signal 9: last words"),
        ("raises", "failed", "OSError: the cause"),
        ("finds a fault", "fault", ""),
        ("hangs", "timed out", "last words"),
    ],
)
def test_a_step_that_goes_wrong_costs_only_itself(monkeypatch, kind, status, message):
    monkeypatch.setattr(steps, "COMMAND", [sys.executable, "-S", "-c", MOCK])
    monkeypatch.setattr(steps, "_TIDYING_SECONDS", 0.1)
    outcome = steps.run(Step(kind, [kind], limit_seconds=3 if kind == "hangs" else 60))
    assert outcome.status == status and message in outcome.message
    assert outcome.result == ({"ok": False} if status == "fault" else None)
    if kind == "hangs" and psutil.pid_exists(orphan := int(outcome.message.split()[-1])):
        assert psutil.Process(orphan).status() != psutil.STATUS_SLEEPING


@pytest.mark.parametrize(
    ("said", "shown"),
    [
        ("/srv/my models/a/config.json is missing", "MODEL is missing"),
        ('File "/opt/lib/x.py", line 3', 'File "<path>", line 3'),
        ("see ~/logs/a.txt, or ./b", "see <path>, or <path>"),
        ("Bearer s3cret and hf_0123456789", "Bearer <key> and <key>"),
        ("tcp://10.1.2.3:29500 and 192.168.0.7 on rig7.lan", "<address> and <address> on <host>"),
        ("GPU-0a1b2c3d-1111 fell off", "<card> fell off"),
        ("vLLM 0.35.0, driver 580.65.06, b/a, nvidia/Qwen3.8", None),
    ],
)
def test_nothing_names_the_machine(monkeypatch, said, shown):
    monkeypatch.setenv("HF_TOKEN", "hf_0123456789")
    monkeypatch.setattr(socket, "gethostname", lambda: "rig7.lan")
    scrubber = privacy.Scrubber(["s3cret"], {"/srv/my models/a": "MODEL"})
    assert scrubber.prose_of([{"message": said}]) == [{"message": shown or said}]


def test_a_benchmark_stands_beside_its_estimate():
    rows = [{"case": f"{name} M=1", "ours_us": 1.5, "floor_us": 1.0} for name in LAYERS]
    result = {"device": "a card", "rows": [*rows, {"case": "qkvz M=256", "ours_us": 9.0}]}
    step = steps.Outcome("ok", result=result)._asdict()
    written = page.render({"version": "1", "steps": {"bench linear": step}})
    assert written.count("| 1.5 | 1.0 |") == len(LAYERS) and "M=256" not in written
    fast, slow = estimates.v100_microseconds("down M=1")
    assert f"| {fast:.1f} to {slow:.1f} |" in written and "never measured" in written
    assert 12.5e6 / 879e3 < fast < 12.5e6 / 663e3 < slow  # its bytes, at rates measured on V100s


@pytest.mark.parametrize(
    "text",
    [
        "[a](https://example.com) ![b](c) <img src=x> <https://example.com> www.example.com",
        r"a\|b | c `d` *e* _f_ ~~g~~ &amp; gate_up \[h\]",
    ],
)
def test_a_files_text_stays_text_on_the_page(text):
    written = page.render({"model": f"{text}\x1b[2J", "steps": {"a": {"result": None}}})
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(written)
    _, _, cell, *_ = (token for token in tokens if token.type == "inline")
    assert [(part.type, part.content) for part in cell.children] == [("text", text + r"\x1b[2J")]
    assert "://" not in written.replace(r"\://", "") and "www." not in written


@pytest.mark.parametrize(
    ("words", "message"),
    [(["--output=a.json"], "names the page"), (["--output=no/a.md"], "in an existing folder")],
)
def test_a_mistake_is_said_before_any_work(words, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["report", *words]) == 2 and message in capsys.readouterr().err


@pytest.mark.full
@pytest.mark.parametrize("machine", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_the_whole_report_on_a_model(machine, checkpoint, tmp_path, monkeypatch, request):
    if machine == "cpu":
        request.getfixturevalue("no_gpu")
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.chdir(tmp_path)
    words = [str(checkpoint), *served.SMALL, f"--api-key={served.KEY}"]
    assert main(["report", *words, "--language-model-only", "--speculation=off"]) == 0
    written, document = (
        (tmp_path / f"inference-patches-report.{kind}").read_text() for kind in ("md", "json")
    )
    print(written)
    statuses = {name: step["status"] for name, step in json.loads(document)["steps"].items()}
    is_skipped = {name: machine == "cpu" and name.startswith("bench") for name in statuses}
    assert statuses == {name: "skipped" if is_skipped[name] else "ok" for name in statuses}
    assert "## Self-checks" in written and "## Headroom in FP16" in written and len(statuses) == 7
    for private in (served.KEY, checkpoint.name, sys.prefix, os.getcwd(), socket.gethostname()):
        assert private not in written + document
