"""A worker's peer channels: opened with its model, checked at every step, closed with it."""

from typing import Any

import torch
from vllm.distributed import get_tp_group

from inference_patches import envs
from inference_patches.formats.packed import GROUP
from inference_patches.hosts.vllm import patching
from inference_patches.hosts.vllm.engine import step_outputs
from inference_patches.hosts.vllm.log import logger
from inference_patches.ops import all_gather, all_reduce, all_reduce_race
from inference_patches.ops.fused_add_rms_norm import MAX_WIDTH
from inference_patches.runtime.ranks import agreement
from inference_patches.runtime.ranks.peer_channel import SERVING_SECONDS, PeerChannel

_outcomes: dict[Any, PeerChannel | str] = {}  # by process group: a draft model shares its target's


def _open(hidden: int) -> PeerChannel | str:
    """Until it returns, the group's all-reduce is vLLM's own."""
    ranks = get_tp_group()
    channel = agreement.connect(ranks.cpu_group, torch.device("cuda", torch.cuda.current_device()))
    if isinstance(channel, str):
        return channel
    all_gather.prepare(channel.device)
    findings = [str(channel.wiring)]
    # The invariant mode's bits must not depend on a timing, and ranks on one card take turns.
    if not (envs.BATCH_INVARIANT.is_on() or channel.shares_a_card):
        width = min(hidden, MAX_WIDTH) // GROUP * GROUP
        heats = all_reduce_race.run(ranks.cpu_group, channel, ranks.all_reduce, width)
        channel.fast_tokens = all_reduce_race.fast_tokens(heats)
        findings += [all_reduce_race.describe(heats), f"ours up to {channel.fast_tokens} tokens"]
    if channel.rank == 0:
        logger.info("Links | %s", " | ".join(findings))
    if channel.fast_tokens:
        return channel
    agreement.disconnect(ranks.cpu_group, channel)
    return "vLLM's all-reduce is faster on these links"


def connect(hidden: int) -> str | None:
    """Returns why the tensor-parallel ranks have no channel, if they have none. All must ask."""
    group = get_tp_group().cpu_group
    if group not in _outcomes:
        _outcomes[group] = _open(hidden)
    return outcome if isinstance(outcome := _outcomes[group], str) else None


def open_channel() -> PeerChannel | None:
    """The tensor-parallel ranks' channel, if they have opened one."""
    outcome = _outcomes.get(get_tp_group().cpu_group)
    return outcome if isinstance(outcome, PeerChannel) else None


def channel_to_sum(rows: torch.Tensor) -> PeerChannel | None:
    """The channel, unless vLLM's all-reduce should take these rows. All ranks choose alike."""
    if (channel := open_channel()) is None or all_reduce.refusal(rows):
        return None
    return channel if len(rows) <= channel.fast_tokens or envs.BATCH_INVARIANT.is_on() else None


def _channels() -> list[PeerChannel]:
    return [outcome for outcome in _outcomes.values() if isinstance(outcome, PeerChannel)]


def _checked(step: Any, *args: Any, **kwargs: Any) -> Any:
    output = step(*args, **kwargs)
    if output is None or not (fences := [channel.fence() for channel in _channels()]):
        return output

    def wait_for_all(_: Any) -> None:
        for wait in fences:
            wait()

    return step_outputs.checked(output, wait_for_all)


def _warm_up_then_hurry(warm_up: Any, worker: Any) -> Any:
    result = warm_up(worker)
    for channel in _channels():
        channel.fence()()
        channel.set_patience(SERVING_SECONDS)
    return result


def _shutdown_and_close(shutdown: Any, worker: Any) -> None:
    shutdown(worker)
    while _outcomes:
        group, outcome = _outcomes.popitem()
        if isinstance(outcome, PeerChannel):
            agreement.disconnect(group, outcome)


def guard(worker_class: Any) -> None:
    patching.wrap(worker_class, "compile_or_warm_up_model")(_warm_up_then_hurry)
    patching.wrap(worker_class, "shutdown")(_shutdown_and_close)
    for step in ("execute_model", "sample_tokens"):
        patching.wrap(worker_class, step)(_checked)
