"""What a command needs of the machine, and what it must not take from the current folder."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from inference_patches.cli import main
from inference_patches.serving.doctor import storage
from tests.support.doctor import examine, messages


@pytest.mark.parametrize(("typed", "is_needed"), [("-tp 2", True), ("-pp 2", True), ("", False)])
def test_dockers_64_mb_of_shared_memory_are_one_fault(checkpoint, monkeypatch, typed, is_needed):
    real = shutil.disk_usage

    def in_docker(path):
        return real(path)._replace(free=64 << 20) if path == storage.SHARED_MEMORY else real(path)

    monkeypatch.setattr(shutil, "disk_usage", in_docker)
    faults = examine(checkpoint, [], typed)[0].faults()
    assert ["64 are free. In Docker give" in fault.message for fault in faults] == [
        True
    ] * is_needed


@pytest.fixture
def closed_home(monkeypatch):
    """Which root cannot write either."""
    monkeypatch.setenv("HOME", os.devnull)
    for name in ("XDG_CACHE_HOME", "VLLM_CACHE_ROOT", "TRITON_HOME", "TRITON_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)


def test_a_home_that_cannot_be_written_is_one_fault_whose_cure_works(
    checkpoint, closed_home, monkeypatch, tmp_path
):
    diagnosis, options = examine(checkpoint, [])
    assert not options and len(diagnosis.faults()) == 1
    assert "Set HOME, or VLLM_CACHE_ROOT" in messages(diagnosis, "fault")
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    assert examine(checkpoint, [])[1]
    storage.check_caches(diagnosis, has_gpu=True)
    assert "Set HOME, or TRITON_CACHE_DIR, " in diagnosis.faults()[-1].message


def test_a_demo_with_nowhere_to_go_is_one_message(closed_home, capsys):
    assert main(["serve", "--port=0"]) == 2
    assert "The demo cannot be saved in" in capsys.readouterr().err


@pytest.mark.parametrize("as_module", [False, pytest.param(True, marks=pytest.mark.full)])
def test_no_command_imports_from_the_current_folder(checkpoint, tmp_path, as_module):
    folder = shutil.copytree(checkpoint, tmp_path / "model")
    for module in ("yaml", "torch", "tabulate", "pydantic"):
        (folder / f"{module}.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    script = Path(sysconfig.get_path("scripts"), "inference-patches")
    program = [sys.executable, "-m", "inference_patches"] if as_module else [script]
    result = subprocess.run([*program, "doctor", ".", "--max-model-len", "512"], cwd=folder)
    assert not (tmp_path / "ran").exists() and result.returncode == 0
