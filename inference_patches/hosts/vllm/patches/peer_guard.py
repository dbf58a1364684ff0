"""A worker's peer channels: opened with its model, checked at every step, closed with it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from vllm.distributed import get_tp_group

from inference_patches.hosts.vllm.patches import step_outputs
from inference_patches.runtime.ranks import agreement
from inference_patches.runtime.ranks.peer_channel import SERVING_SECONDS, PeerChannel

_outcomes: dict[Any, PeerChannel | str] = {}  # by process group: a draft model shares its target's


def tensor_parallel_channel() -> PeerChannel | str:
    """The channel, or why there is none. All the ranks must ask."""
    group = get_tp_group().cpu_group
    if group not in _outcomes:
        device = torch.device("cuda", torch.cuda.current_device())
        _outcomes[group] = agreement.connect(group, device)
    return _outcomes[group]


def open_channel() -> PeerChannel | None:
    """The tensor-parallel ranks' channel, if they have opened one."""
    outcome = _outcomes.get(get_tp_group().cpu_group)
    return outcome if isinstance(outcome, PeerChannel) else None


def _channels() -> list[PeerChannel]:
    return [outcome for outcome in _outcomes.values() if isinstance(outcome, PeerChannel)]


def _checked(step: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(step)
    def checked_step(*args: Any, **kwargs: Any) -> Any:
        output = step(*args, **kwargs)
        if output is None or not (fences := [channel.fence() for channel in _channels()]):
            return output

        def wait_for_all(_: Any) -> None:
            for wait in fences:
                wait()

        return step_outputs.checked(output, wait_for_all)

    return checked_step


@functools.cache
def guard(worker_class: Any) -> None:
    warm_up, shutdown = worker_class.compile_or_warm_up_model, worker_class.shutdown

    def warm_up_then_hurry(worker: Any) -> Any:
        result = warm_up(worker)
        for channel in _channels():
            channel.fence()()
            channel.set_patience(SERVING_SECONDS)
        return result

    def shutdown_and_close(worker: Any) -> None:
        shutdown(worker)
        while _outcomes:
            group, outcome = _outcomes.popitem()
            if isinstance(outcome, PeerChannel):
                agreement.disconnect(group, outcome)

    worker_class.compile_or_warm_up_model = warm_up_then_hurry
    worker_class.shutdown = shutdown_and_close
    worker_class.execute_model = _checked(worker_class.execute_model)
    worker_class.sample_tokens = _checked(worker_class.sample_tokens)
