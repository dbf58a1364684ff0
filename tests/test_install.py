"""The README's set-up checks, and installs outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest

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
    for cure in ("PYTHON=python3.12", "python3.14-dev", "apt install g++", "has 3 GB free"):
        assert cure in str(stopped.value)
    assert not any(tmp_path.iterdir())


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
def test_systemd_accepts_the_manuals_unit(tmp_path):
    unit = (ROOT / "docs/service.md").read_text().split("```ini\n")[1].partition("```")[0]
    file = tmp_path / "inference-patches.service"
    file.write_text(unit.replace("/opt/inference-patches", str(ROOT)))
    result = subprocess.run(["systemd-analyze", "verify", file], capture_output=True, text=True)
    assert result.returncode == 0 and file.name not in result.stderr, result.stderr


@pytest.mark.full
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout_it_serves(source, checkpoint, tmp_path):
    """The new environment borrows vLLM from this one, and nothing else of ours. Takes HEAD."""
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    (site,) = tmp_path.glob("venv/lib/*/site-packages")
    pip = [tmp_path / "venv/bin/python", "-m", "pip"]
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        build = f"--config-settings=build-dir={tmp_path / 'build'}"
        subprocess.run([*pip, "wheel", "--no-deps", build, "-w", tmp_path, ROOT], check=True)
        (requirement,) = tmp_path.glob("*.whl")
        tops = {
            name.split("/")[0].split("-")[0] for name in zipfile.ZipFile(requirement).namelist()
        }
        assert tops == {"inference_patches", "inference_patches_native"}
    subprocess.run([*pip, "install", requirement], check=True)

    program = tmp_path / "venv/bin/inference-patches"
    assert "linear_gemv_nvfp4" in subprocess.check_output([program, "kernels"], text=True)
    assert not (site / "torch").exists()

    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "inference_patches" not in entry.name and not (site / entry.name).exists():
            (site / entry.name).symlink_to(entry)
    script = Path(sysconfig.get_path("scripts"), "vllm").read_text()
    (tmp_path / "venv/bin/vllm").write_text(f"#!{pip[0]}\n{script.partition(os.linesep)[2]}")
    (tmp_path / "venv/bin/vllm").chmod(0o755)
    environment = {"CUDA_VISIBLE_DEVICES": "", "XDG_CACHE_HOME": str(tmp_path), "PYTHONPATH": ""}
    if source == "wheel" and sys.version_info >= (3, 11):
        command = [program, "doctor", checkpoint, "--gpus=2x16", "--json", "-tp", "2"]
        report = subprocess.check_output(command, cwd=tmp_path, env=os.environ | environment)
        assert json.loads(report)["model"]["vllm"] == "0.35.0"
        assert (
            f"{tmp_path}/venv/vllm-0.35.0/bin/vllm serve" in json.loads(report)["launch"]["command"]
        )
    with Server([str(program), "serve"], environment, tmp_path / "log") as server:
        reply = server.wait_until_ready().post("/v1/completions", prompt="Hello", max_tokens=4)
        assert reply["usage"]["completion_tokens"] == 4
        assert served.FUSED in server.route_reports()[0]
        assert (
            str(site / "inference_patches_native")
            in Path(f"/proc/{server.process.pid}/maps").read_text()
        )
