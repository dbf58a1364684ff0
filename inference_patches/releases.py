"""The two releases of vLLM that we serve on, and the facts in which they differ."""

from dataclasses import dataclass
from importlib import metadata

from inference_patches.errors import SetupError


@dataclass(frozen=True)
class Release:
    version: str
    oldest_python: tuple[int, int]
    has_volta_kernels: bool  # of its own, which take whatever our routes leave
    has_hyper_connections: bool
    has_cpu_platform: bool  # ours, for the references
    caches_gdn_prefixes_by_default: bool
    caches_prefixes_with_drafts: bool  # and keeps a GDN model's output right
    speculates_in_graphs: bool  # so that Python does not set a round's pace
    compiles: bool  # with Inductor, which copies the embedding table while it tunes
    splits_qkvz_for_lora: bool

    def __str__(self) -> str:
        return f"vLLM {self.version}"


V0_19 = Release(
    "0.19.1",
    oldest_python=(3, 10),
    has_volta_kernels=True,
    has_hyper_connections=False,
    has_cpu_platform=True,
    caches_gdn_prefixes_by_default=False,
    caches_prefixes_with_drafts=False,
    speculates_in_graphs=False,
    compiles=True,
    splits_qkvz_for_lora=True,
)
V0_35 = Release(
    "0.35.0",
    oldest_python=(3, 11),
    has_volta_kernels=False,
    has_hyper_connections=True,
    has_cpu_platform=False,
    caches_gdn_prefixes_by_default=True,
    caches_prefixes_with_drafts=True,
    speculates_in_graphs=True,
    compiles=False,
    splits_qkvz_for_lora=False,
)
BY_VERSION = {release.version: release for release in (V0_19, V0_35)}
UTILIZATION = 0.9  # of a card's memory by default: that of 0.19.1, which our platform gives 0.35.0


def installed_version() -> str | None:
    try:
        return metadata.version("vllm").partition("+")[0]
    except metadata.PackageNotFoundError:
        return None


def installed() -> Release:
    """That of this environment. Raises if it is none of ours."""
    cure = "Install this package with its `vllm` extra."
    if (version := installed_version()) is None:
        raise SetupError(f"vLLM is not installed. {cure}")
    if version not in BY_VERSION:
        raise SetupError(
            f"inference-patches needs vLLM {' or '.join(BY_VERSION)}, and vLLM {version} is "
            f"untested. {cure}"
        )
    return BY_VERSION[version]
