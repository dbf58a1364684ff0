"""Makes a light environment for each given SGLang release, in .venv/sglang-RELEASE.

It holds the real wheel without its 10 GB of dependencies, and borrows the rest from .venv.
"""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

CONSTRAINTS = Path(__file__).resolve().parents[1] / "constraints"


def prepare(release: str) -> None:
    folder = Path(sys.prefix, f"sglang-{release}")
    requirements, stamp = CONSTRAINTS / f"sglang-{release}.txt", folder / "installed"
    if stamp.exists() and stamp.read_bytes() == requirements.read_bytes():
        return
    print(f"Installing SGLang {release}, for the tests alone, into {folder}.", file=sys.stderr)
    venv.create(folder, clear=True, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", str(folder / "bin" / "python")]
    subprocess.run(
        [*pip, "install", "-q", "--no-deps", "--no-compile", "-r", str(requirements)], check=True
    )
    (site,) = folder.glob("lib/*/site-packages")
    borrowed = sysconfig.get_path("purelib")
    (site / "borrowed.pth").write_text(f"import site; site.addsitedir({borrowed!r})\n")
    stamp.write_bytes(requirements.read_bytes())


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        prepare(argument)
