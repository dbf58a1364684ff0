"""Makes a light environment inside .venv for each given host, such as sglang-1.0.1."""

import sys
from pathlib import Path

from inference_patches.errors import SetupError
from inference_patches.releases import V0_35
from inference_patches.serving import environment

CONSTRAINTS = Path(__file__).resolve().parents[1] / "constraints"


def prepare(host: str) -> None:
    if host != f"vllm-{V0_35.version}":
        environment.prepare(Path(sys.prefix, host), CONSTRAINTS / f"{host}.txt")
    elif not environment.python_refusal(V0_35):
        environment.python(V0_35)


if __name__ == "__main__":
    try:
        for argument in sys.argv[1:]:
            prepare(argument)
    except SetupError as error:
        sys.exit(str(error))
