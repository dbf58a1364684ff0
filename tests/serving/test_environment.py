"""Adding vLLM's wheel with the real pip, from a stand-in for that wheel."""

import os
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from inference_patches import vllm_version
from inference_patches.errors import SetupError
from inference_patches.serving import environment

NAME = f"vllm-{vllm_version.VERSION}"
REQUIRE = """
import os, sys
if sys.argv[1] == "read-only":  # whoever runs the tests
    os.access = lambda path, mode: mode != os.W_OK
from inference_patches.serving import environment
environment.require_vllm()
import vllm
print(vllm.__file__, os.environ.get("PYTHONPATH"))
"""


@pytest.fixture
def wheel(tmp_path, monkeypatch):
    with zipfile.ZipFile(file := tmp_path / f"{NAME}-py3-none-any.whl", "w") as wheel:
        wheel.writestr("vllm.py", "")
        facts = f"Name: vllm\nVersion: {vllm_version.VERSION}\nRequires-Dist: torch==99\n"
        wheel.writestr(f"{NAME}.dist-info/METADATA", f"Metadata-Version: 2.1\n{facts}")
        wheel.writestr(f"{NAME}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{NAME}.dist-info/RECORD", "")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return file


@pytest.fixture
def start(wheel, tmp_path):
    """In an environment as `pip install ".[vllm]"` leaves it."""
    venv.create(tmp_path / "env", symlinks=True)
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.startswith(("vllm", "__pycache__")):
            (packages / entry.name).symlink_to(entry)

    def start(kind="writable"):
        command = [tmp_path / "env/bin/python", "-c", REQUIRE, kind]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    return start


@pytest.mark.parametrize(("kind", "home"), [("writable", "env"), ("read-only", "cache")])
def test_several_starts_at_once_all_get_the_wheel_alone(start, wheel, tmp_path, kind, home):
    for process in [start(kind), start(kind)]:
        said, errors = process.communicate()
        assert said.startswith(str(tmp_path / home)), errors
    wheel.unlink()
    said, errors = start(kind).communicate()
    file, children = said.split()
    assert not errors and (os.path.dirname(file) in children) == (kind == "read-only")


def test_without_the_extra_nothing_is_installed(start, tmp_path):
    next(tmp_path.glob("env/lib/*/site-packages/xgrammar-*")).unlink()
    errors = start().communicate()[1]
    assert "with its `vllm` extra" in errors and "Installing" not in errors


def test_a_failed_install_says_so_and_the_next_succeeds(wheel, tmp_path):
    pins, away = [NAME.replace("-", "==")], wheel.rename(tmp_path / "away")
    with pytest.raises(SetupError, match="pip could not install vllm"):
        environment.set_aside(pins)
    away.rename(wheel)
    assert (environment.set_aside(pins) / "vllm.py").exists()


def test_python_3_10_gets_one_message(monkeypatch):
    monkeypatch.setattr(sys, "version_info", (3, 10, 0))
    with pytest.raises(SetupError, match=r"needs Python 3\.11 or later"):
        environment.require_vllm()
