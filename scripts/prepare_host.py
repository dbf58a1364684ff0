"""Makes a light environment inside .venv for each given host, such as sglang-1.0.1.

It holds the host's own wheel, and borrows the gigabytes of dependencies from .venv.
"""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

CONSTRAINTS = Path(__file__).resolve().parents[1] / "constraints"


def prepare(host: str) -> None:
    folder, pins = Path(sys.prefix, host), CONSTRAINTS / f"{host}.txt"
    stamp = folder / "installed"  # written last: a folder without it is begun anew
    if stamp.exists() and stamp.read_text() == pins.read_text():
        return
    venv.create(folder, clear=True, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", str(folder / "bin" / "python"), "install"]
    subprocess.run([*pip, "--quiet", "--no-deps", "--no-compile", "-r", str(pins)], check=True)
    (packages,) = folder.glob("lib/*/site-packages")
    lender = sysconfig.get_path("purelib")
    (packages / "borrowed.pth").write_text(f"import site; site.addsitedir({lender!r})\n")
    stamp.write_text(pins.read_text())


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        prepare(argument)
