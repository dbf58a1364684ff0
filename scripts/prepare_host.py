"""Makes a light environment for each given host, such as sglang-1.0.1, inside .venv.

It holds the real wheel without its 10 GB of dependencies, and borrows the rest from .venv, whose
torch has sm_70.
"""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

CONSTRAINTS = Path(__file__).resolve().parents[1] / "constraints"
_START_UP = {
    "vllm-0.35.0": "import inference_patches.hosts.vllm.releases.v0_35.old_torch as old; "
    "old.fill_in()\n"
}


def prepare(host: str) -> Path:
    folder = Path(sys.prefix, host)
    requirements, stamp = CONSTRAINTS / f"{host}.txt", folder / "installed"
    if stamp.exists() and stamp.read_bytes() == requirements.read_bytes():
        return folder
    print(f"Installing {host} into {folder}. This happens once.", file=sys.stderr)
    venv.create(folder, clear=True, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", str(folder / "bin" / "python")]
    install = ["install", "-q", "--no-deps", "--no-compile", "-r", str(requirements)]
    if subprocess.call([*pip, *install], stdout=sys.stderr):
        sys.exit("The install failed: see pip's message above.")
    (site,) = folder.glob("lib/*/site-packages")
    borrowed = sysconfig.get_path("purelib")
    start_up = f"import site; site.addsitedir({borrowed!r})\n" + _START_UP.get(host, "")
    (site / "borrowed.pth").write_text(start_up)
    stamp.write_bytes(requirements.read_bytes())
    return folder


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        prepare(argument)
