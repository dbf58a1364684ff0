"""What our shared hooks need from a release of vLLM. Each folder here provides it for one."""

import functools
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from inference_patches import releases
from inference_patches.envs import FeatureFlags

if TYPE_CHECKING:
    from inference_patches.plan import Plan


class Adapter(ABC):
    """Its methods import on use, since vLLM's platform must be chosen before most of it loads."""

    release: releases.Release
    launcher: str  # the module that runs the API server
    experts_factory: str  # what Qwen's block of experts calls to build them

    @abstractmethod
    def platform(self) -> str | None:
        """The name of our platform's class, if the flags call for it."""

    @abstractmethod
    def keep_out_what_cannot_load(self) -> None:
        """Before vLLM is imported in a process that has no platform of ours."""

    @abstractmethod
    def register(self, flags: FeatureFlags) -> None:
        """In every process."""

    @abstractmethod
    def before_load(self, plan: "Plan", vllm_config: Any) -> None:
        """In a worker, before each model is built."""

    @abstractmethod
    def after_load(self, model: Any, plan: "Plan") -> None:
        """Once its weights are in, and the shared routes are set."""

    @abstractmethod
    def gdn_layer(self) -> Any: ...

    @abstractmethod
    def gdn_kernels(self) -> Any:
        """The package of vLLM's Triton kernels for that layer."""

    @abstractmethod
    def decoder_layer(self) -> Any: ...

    @abstractmethod
    def decoder_norm(self) -> Any: ...

    @abstractmethod
    def key_check(self) -> Any:
        """The module from which the API server takes its AuthenticationMiddleware."""

    @abstractmethod
    def generation_error(self) -> Any: ...

    @abstractmethod
    def cpu_lengths(self, attention_metadata: Any) -> Any:
        """The prompts' lengths, if they are known without a synchronisation."""

    @abstractmethod
    def spreads_tokens(self, vllm_config: Any) -> bool:
        """Whether sequence parallelism gives each rank's hyper-connections other tokens."""


@functools.cache  # it reads the disk, and every layer asks
def adapter() -> Adapter:
    if releases.installed() is releases.V0_19:
        from inference_patches.hosts.vllm.releases.v0_19 import Adapter19

        return Adapter19()
    from inference_patches.hosts.vllm.releases.v0_35 import Adapter35

    return Adapter35()
