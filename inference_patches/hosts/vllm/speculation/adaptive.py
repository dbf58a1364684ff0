"""Has the scheduler choose each step's drafts by our policy, and the runner hold a graph for each.

All of this goes once a speculator's config can choose a step's drafts.
"""

from typing import Any

from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.v1.core.sched.scheduler import Scheduler

from inference_patches.hosts.vllm import patching
from inference_patches.hosts.vllm.speculation import options
from inference_patches.plan import depth

# Every width has a graph for each of these, and fewer clients are padded to the next.
_GRAPH_CLIENTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)


def _with_a_policy(initialize: Any, scheduler: Any, *args: Any, **kwargs: Any) -> None:
    initialize(scheduler, *args, **kwargs)
    config, scheduler.depth_policy = scheduler.vllm_config, None
    if drafter := options.adaptive_drafter(config):
        is_v100 = "V100" in current_platform.get_device_name()
        ranks, sequences = config.parallel_config.tensor_parallel_size, _sequences(config)
        costs = depth.costs_of(is_v100, ranks, config.model_config.is_moe)
        scheduler.depth_policy = depth.Policy(costs, drafter, sequences)
        # With a schedule, vLLM does not pad a new request to the widest step.
        scheduler.dynamic_sd_lookup = [0] * (1 + sequences)


def _sequences(vllm_config: Any) -> int:
    return int(vllm_config.scheduler_config.max_num_seqs)


def _choosing(update: Any, scheduler: Any, scheduled: Any) -> None:
    """These drafts are made at the end of the step, and checked in the next."""
    if policy := scheduler.depth_policy:
        for request in scheduled.finished_req_ids:
            policy.forget(request)
        stepping = scheduled.num_scheduled_tokens
        others = (r for r in scheduler.running if r.request_id not in stepping)
        # Only a step in which all have as many drafts runs in a graph.
        pending = {r.request_id: len(r.spec_token_ids) for r in others if r.spec_token_ids}
        width = policy.choose([*stepping, *pending], next(iter(pending.values()), None))
        scheduled.num_spec_tokens_to_schedule = width
    update(scheduler, scheduled)


def _observing(update: Any, scheduler: Any, scheduled: Any, output: Any) -> Any:
    counts = list(map(len, output.sampled_token_ids or ()))  # before a stop cuts them
    outputs = update(scheduler, scheduled, output)
    if policy := scheduler.depth_policy:
        for name, count in zip(output.req_ids, counts, strict=False):
            if count and (request := scheduler.requests.get(name)):
                width = len(scheduled.scheduled_spec_decode_tokens.get(name, ()))
                policy.observe(name, width, count - 1, request.all_token_ids)
    return outputs


def _query_lengths(lengths: Any, vllm_config: Any, widest: int) -> Any:
    if not (drafter := options.adaptive_drafter(vllm_config)):
        return lengths(vllm_config, widest)
    sequences = _sequences(vllm_config)
    clients = {1 + width: depth.most_clients(width, sequences) for width in depth.WIDTHS}
    if drafter.block:  # it drafts whole blocks, in graphs no larger than the target's largest
        clients[1 + depth.DEEPEST] = max(clients[1 + depth.DEEPEST], min(sequences, 4))
    return clients


def _with_fewer_graphs(split: Any, vllm_config: Any, legacy_sizes: bool, *rest: Any) -> None:
    """vLLM would take every count of clients that any width rounds its token sizes to."""
    compilation, sequences = vllm_config.compilation_config, _sequences(vllm_config)
    is_given = legacy_sizes or compilation.decode_cudagraph_capture_request_sizes is not None
    if options.adaptive_drafter(vllm_config) and not is_given:
        most = min(sequences, compilation.max_decode_cudagraph_capture_requests or sequences)
        sizes = sorted({min(size, most) for size in _GRAPH_CLIENTS})
        compilation.decode_cudagraph_capture_request_sizes = sizes
    split(vllm_config, legacy_sizes, *rest)


def install() -> None:
    patching.wrap(Scheduler, "__init__")(_with_a_policy)
    patching.wrap(Scheduler, "_update_after_schedule")(_choosing)
    patching.wrap(Scheduler, "update_from_output")(_observing)
    patching.wrap(VllmConfig, "get_decode_cudagraph_query_lens")(_query_lengths)
    patching.wrap(VllmConfig, "_split_cudagraph_capture_sizes")(_with_fewer_graphs)
