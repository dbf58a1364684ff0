"""Setting up a light environment with the real pip, from a local wheel."""

import subprocess
import sys
import time
import zipfile

import pytest

from inference_patches.errors import SetupError
from inference_patches.serving import environment

PREPARE = (
    "import sys, pathlib; from inference_patches.serving import environment; "
    "environment.prepare(*map(pathlib.Path, sys.argv[1:]))"
)


@pytest.fixture
def requirements(tmp_path):
    with zipfile.ZipFile(tmp_path / "host-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("host.py", "")
        wheel.writestr(
            "host-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: host\nVersion: 1\n"
        )
        wheel.writestr("host-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("host-1.dist-info/RECORD", "")
    (file := tmp_path / "host-1.txt").write_text(f"--no-index\n-f {tmp_path}\nhost==1\n")
    return file


def start(folder, requirements):
    command = [sys.executable, "-c", PREPARE, folder, requirements]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


def works(folder):
    return subprocess.call([folder / "bin/python", "-c", "import host, tabulate"]) == 0


def test_of_several_at_once_one_installs_and_all_can_use_it(requirements, tmp_path):
    processes = [start(tmp_path / "env", requirements) for _ in range(3)]
    said = [process.communicate()[1] for process in processes]
    assert [process.returncode for process in processes] == [0] * 3 and works(tmp_path / "env")
    assert sum("Installing host-1" in each for each in said) == 1
    assert "Successfully installed host-1" in (tmp_path / "env/install.log").read_text()


def test_a_killed_set_up_is_begun_anew(requirements, tmp_path):
    with start(folder := tmp_path / "env", requirements) as process:
        while not (folder / "bin/activate").exists():
            time.sleep(0.01)
        process.kill()
    assert not (folder / "installed").exists()
    (folder / "half-written").touch()
    environment.prepare(folder, requirements)
    assert works(folder) and not (folder / "half-written").exists()


def test_a_failed_install_says_so_and_the_next_succeeds(requirements, tmp_path):
    (wheel,) = tmp_path.glob("*.whl")
    away = wheel.rename(tmp_path / "away")
    with pytest.raises(SetupError, match="pip could not install host-1"):
        environment.prepare(tmp_path / "env", requirements)
    away.rename(wheel)
    environment.prepare(tmp_path / "env", requirements)
    assert works(tmp_path / "env")


def test_an_earlier_versions_environment_is_mended_with_no_download(requirements, tmp_path):
    environment.prepare(folder := tmp_path / "env", requirements)
    (start_up,) = folder.glob("lib/*/site-packages/borrowed.pth")
    start_up.write_text("import a.module.that.has.moved\n")
    (folder / "installed").write_text("# Another comment.\n" + requirements.read_text())
    next(tmp_path.glob("*.whl")).unlink()
    environment.prepare(folder, requirements)
    assert works(folder)
