"""Makes a turn of a conversation cost only what is new. See docs/design/prefix-cache.md."""

from typing import Any

from vllm.config import SchedulerConfig

from inference_patches.hosts.vllm import api, patching
from inference_patches.hosts.vllm.cache import chunks, offloading


def _with_our_policies(get_class: Any, config: Any) -> type:
    """Over whichever scheduler is configured. Until `scheduler_cls` can name more than one."""
    from vllm.v1.core.sched.scheduler import Scheduler

    from inference_patches.hosts.vllm.cache.turns import TurnScheduler

    chosen: type = get_class(config)
    if not issubclass(chosen, Scheduler):
        return chosen
    return type(chosen.__name__, (chunks.SharingScheduler, TurnScheduler, chosen), {})


def install() -> None:
    patching.wrap(SchedulerConfig, "get_scheduler_cls")(_with_our_policies)
    chunks.install()
    offloading.install()
    if api.is_this_process():
        from inference_patches.hosts.vllm.cache import encoding

        encoding.install()
