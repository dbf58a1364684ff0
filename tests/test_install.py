"""The README's set-up checks, and installs outside the checkout."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from inference_patches import vllm_version
from scripts import prepare
from tests.support import served
from tests.support.served import Server

ROOT = Path(__file__).parents[1]


def test_an_unready_machine_hears_every_problem_before_anything_is_installed(monkeypatch, tmp_path):
    monkeypatch.setattr(prepare, "VENV", tmp_path / "venv")
    monkeypatch.setattr(sys, "version_info", (3, 14, 0))
    monkeypatch.setattr(shutil, "which", lambda name: None)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=3e9))
    monkeypatch.setattr(sysconfig, "get_path", lambda name: tmp_path)
    with pytest.raises(SystemExit) as stopped:
        prepare.main(["vllm"])
    for cure in ("uv python install 3.12", "python3.11-dev", "apt install g++", "has 3 GB free"):
        assert cure in str(stopped.value)
    assert not any(tmp_path.iterdir())


def test_on_python_3_10_it_takes_a_newer_one_that_runs(monkeypatch, tmp_path):
    scripts = {"python3.13": "exit 127", "python3.11": f'echo "$@" > {tmp_path}/said'}
    for name, script in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "venv/lib/python3.10/site-packages/torch").mkdir(parents=True)
    monkeypatch.setattr(prepare, "VENV", tmp_path / "venv")
    monkeypatch.setattr(sys, "version_info", (3, 10, 0))
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SystemExit, match="0"):
        prepare.main(["vllm"])
    assert (tmp_path / "said").read_text().split() == [prepare.__file__, "vllm"]


def test_a_second_install_waits_and_a_stop_leaves_none_running(tmp_path):
    """With a set-up whose install is a child that sleeps."""
    for name in ("scripts/serve", "scripts/prepare.py", "constraints/vllm.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    for name in ("pyproject.toml", "CMakeLists.txt"):
        (tmp_path / name).touch()
    source = tmp_path / "scripts/prepare.py"
    sleeping = "subprocess.call(['sh', '-c', 'echo Installing >&2; exec sleep 300'])"
    source.write_text(source.read_text().replace("    install(extras)", f"    {sleeping}"))
    with contextlib.ExitStack() as stack:
        scripts = []
        for said in (b"Installing", b"Waiting for another process"):
            script = subprocess.Popen([tmp_path / "scripts/serve"], stderr=subprocess.PIPE)
            scripts.append(stack.enter_context(script))
            stack.callback(script.terminate)
            assert script.stderr.readline().startswith(said)
        for script in reversed(scripts):
            script.terminate()
            # The pipe closes only once all that hold it have ended.
            assert script.communicate(timeout=60)[1] == b"" and script.returncode == 0


def test_the_install_shows_its_progress_and_the_end_of_a_failure(monkeypatch, tmp_path, capsys):
    said = [
        "Downloading six-1.17.0-py2.py3-none-any.whl (11 kB)",
        "Downloading torch-2.10.0-cp311-cp311-manylinux_2_28_x86_64.whl (915.7 MB)",
        "  [3/22] Generating kernels/linear.sm_70.cubin",
        "  error: no space left",
    ]
    (python := tmp_path / "bin" / "python").parent.mkdir()
    python.write_text("\n".join(["#!/bin/sh", *(f"echo '{line}'" for line in said), "exit 1"]))
    python.chmod(0o755)
    monkeypatch.setattr(prepare, "VENV", tmp_path)
    with pytest.raises(SystemExit, match="no space left"):
        prepare.pip_install("Step")
    shown = [line.strip() for line in capsys.readouterr().err.splitlines()]
    assert shown[:-1] == ["Step", "downloading torch, 915.7 MB", "compiled 3 of 22"]


def test_the_version_stands_once_and_the_install_has_no_second_vllm():
    sources = [*ROOT.glob("inference_patches/**/*.py"), *ROOT.glob("scripts/*.py")]
    sources += [ROOT / name for name in ("pyproject.toml", "Dockerfile", "scripts/test")]
    naming = [file.name for file in sources if vllm_version.VERSION in file.read_text()]
    assert naming == ["vllm_version.py"]
    assert not re.search("^vllm|flashinfer|cutlass", prepare.CONSTRAINTS.read_text(), re.MULTILINE)


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
def test_systemd_accepts_the_manuals_unit(tmp_path):
    unit = (ROOT / "docs/service.md").read_text().split("```ini\n")[1].partition("```")[0]
    file = tmp_path / "inference-patches.service"
    file.write_text(unit.replace("/opt/inference-patches", str(ROOT)))
    result = subprocess.run(["systemd-analyze", "verify", file], capture_output=True, text=True)
    assert result.returncode == 0 and file.name not in result.stderr, result.stderr


@pytest.mark.full
def test_a_wheel_from_the_git_url_serves_outside_the_checkout(checkpoint, tmp_path):
    """The new environment borrows the extra from this one, and fetches vLLM. Takes HEAD."""
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    (site,) = tmp_path.glob("venv/lib/*/site-packages")
    pip = [tmp_path / "venv/bin/python", "-m", "pip"]
    subprocess.run([*pip, "wheel", "--no-deps", "-w", tmp_path, f"git+{ROOT.as_uri()}"], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    tops = {name.split("/")[0].split("-")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert tops == {"inference_patches", "inference_patches_native", "inference_patches.pth"}
    subprocess.run([*pip, "install", wheel], check=True)

    program = tmp_path / "venv/bin/inference-patches"
    assert "linear_gemv_nvfp4" in subprocess.check_output([program, "kernels"], text=True)
    assert not (site / "torch").exists()

    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        is_borrowed = not re.search(r"inference_patches|^vllm|\.pth$", entry.name)
        if is_borrowed and not (site / entry.name).exists():
            (site / entry.name).symlink_to(entry)
    environment = {"CUDA_VISIBLE_DEVICES": "", "XDG_CACHE_HOME": str(tmp_path), "PYTHONPATH": ""}
    command = [program, "doctor", checkpoint, "--gpus=2x16", "--json", "-tp", "2"]
    report = subprocess.check_output(command, cwd=tmp_path, env=os.environ | environment)
    assert f"{tmp_path}/venv/bin/vllm serve" in json.loads(report)["launch"]["command"]
    with Server([str(program), "serve"], environment, tmp_path / "log") as server:
        reply = server.wait_until_ready().post("/v1/completions", prompt="Hello", max_tokens=4)
        assert reply["usage"]["completion_tokens"] == 4
        assert served.FUSED in server.route_reports()[0]
        assert (
            str(site / "inference_patches_native")
            in Path(f"/proc/{server.process.pid}/maps").read_text()
        )
