"""Ends a request whose logits are not finite, in an error that says why. The others go on.

A worker sends each row's largest logit to the CPU, ahead of the sampled tokens, so that it is
there when they are. The scheduler ends the request, and the API server raises the error.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.request import RequestStatus

from inference_patches.hosts.vllm import patching
from inference_patches.hosts.vllm.engine import step_outputs
from inference_patches.hosts.vllm.log import logger
from inference_patches.ops import row_maxima

MESSAGE = (
    "The model's logits are not finite: an activation overflowed FP16, whose largest value is "
    "65,504. Rephrase or shorten the prompt. If it recurs, `inference-patches verify range MODEL` "
    "shows the layer, and the cure is another checkpoint, or a GPU with BF16."
)


class _Step(NamedTuple):
    requests: list[str]
    starts: Sequence[int]  # of each request's rows, and the end of the last
    largest: torch.Tensor  # of each part of each row

    def mark(self, output: Any) -> None:
        """Rows behind the last sampled token are rejected drafts, or an unfinished prompt."""
        largest = self.largest.amax(dim=1).tolist()
        if math.isfinite(sum(largest)):
            return
        marks = output.num_nans_in_logits = output.num_nans_in_logits or {}
        for request, start, stop in zip(self.requests, self.starts, self.starts[1:], strict=False):
            sampled = len(output.sampled_token_ids[output.req_ids.index(request)])
            rows = largest[start : start + max(sampled, int(stop - start > 1))]
            if not math.isfinite(sum(rows)):
                marks[request] = max(1, marks.get(request, 0))


_steps: list[_Step] = []  # at most one, from the sampler to the end of `sample_tokens`


def _watching(sample: Any, sampler: Any, logits: torch.Tensor, batch: Any, *rest: Any) -> Any:
    """Before the sampler, which may change them."""
    starts = batch.cu_num_logits_np.tolist()
    _steps[:] = [_Step(list(batch.req_ids), starts, row_maxima.send(logits))]
    return sample(sampler, logits, batch, *rest)


def _marking(sample_tokens: Any, *args: Any, **kwargs: Any) -> Any:
    _steps.clear()
    output = sample_tokens(*args, **kwargs)
    return step_outputs.checked(output, _steps.pop().mark) if _steps else output


def watch_logits() -> None:
    """In a worker. Until vLLM itself ends a request whose logits are not finite."""
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner
    from vllm.v1.worker.gpu.sample.sampler import Sampler
    from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

    for sampler_class in (Sampler, RejectionSampler):
        patching.wrap(sampler_class, "__call__")(_watching)
    patching.wrap(GPUModelRunner, "sample_tokens")(_marking)


def _overflowed(output: Any) -> set[str]:
    marked = {request for request, count in (output.num_nans_in_logits or {}).items() if count}
    prompts = output.prompt_logprobs_dict.items()
    return marked | {request for request, rows in prompts if rows and rows.logprobs.isnan().any()}


def end_overflowed_requests() -> None:
    @patching.wrap(Scheduler, "update_from_output")
    def ending(update: Any, scheduler: Any, scheduled: Any, output: Any) -> Any:
        known = filter(None, map(scheduler.requests.get, _overflowed(output)))
        failed = [request for request in known if not request.is_finished()]
        for request in failed:
            logger.error("Request %s: %s", request.request_id, MESSAGE)
            # In prefill, NaN reaches earlier tokens too, which other requests may share.
            groups = scheduler.kv_cache_manager.get_block_ids(request.request_id)
            scheduler.kv_cache_manager.evict_blocks({block for ids in groups for block in ids})
            scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ERROR)
        outputs = update(scheduler, scheduled, output)
        for request in failed:
            last = EngineCoreOutput(
                request_id=request.request_id,
                new_token_ids=[],
                finish_reason=FinishReason.ERROR,
                stop_reason=MESSAGE,
                events=request.take_events(),
            )
            outputs.setdefault(request.client_index, EngineCoreOutputs()).outputs.append(last)
        return outputs
