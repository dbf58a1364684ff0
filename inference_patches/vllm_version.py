"""The one release of vLLM that we serve on."""

from importlib import metadata

from inference_patches.errors import SetupError

VERSION = "0.35.0"
NAME = f"vLLM {VERSION}"
UTILIZATION = 0.9  # of a card's memory by default. vLLM's own leaves no room for a long prefill.


def installed() -> str | None:
    try:
        return metadata.version("vllm").partition("+")[0]
    except metadata.PackageNotFoundError:
        return None


def require() -> None:
    if (version := installed()) is None:
        raise SetupError("vLLM is not installed. Install this package with its `vllm` extra.")
    if version != VERSION:
        raise SetupError(
            f"inference-patches needs {NAME}, and this is vLLM {version}. Install this package "
            f"with its `vllm` extra, and then run `pip install --no-deps vllm=={VERSION}`."
        )
