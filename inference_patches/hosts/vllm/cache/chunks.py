"""Prefills in small chunks while other requests decode, since they wait for each chunk."""

from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.core import EngineCore

from inference_patches.hosts.vllm import patching

# Each chunk dequantizes the weights, which on a V100 costs as much as about 200 tokens.
SHARED_CHUNK_TOKENS = 320
_LEAST_CHUNK_TOKENS = 64  # the threshold would also cut a step of drafts
_LEAST_GRAPHED_TOKENS = 128  # in a smaller chunk, reading the weights would slow the prompt


class SharingScheduler(Scheduler):
    """A step that mixes a prompt with streams has no graph, and waits for Python's launches.

    So one prompt takes turns with them, where the workers have a graph for enough of its tokens.
    """

    graphed_tokens = 0

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._chooses_threshold = not self.scheduler_config.long_prefill_token_threshold
        self._was_prompts_turn = False
        self._last_offered: str | None = None

    def _has_one_prompt(self, prefills: int) -> bool:
        """A waiting one is offered a single turn: if it cannot start, that step stays empty."""
        running, waiting = self.get_request_counts()
        if prefills or not self.waiting or running >= self.max_num_running_reqs:
            return prefills == 1 and not waiting
        offered, self._last_offered = self._last_offered, self.waiting.peek_request().request_id
        return waiting == 1 and offered != self._last_offered and not self._was_prompts_turn

    def schedule(self, throttle_prefills: bool = False) -> Any:
        if not self._chooses_threshold:
            return super().schedule(throttle_prefills)
        streams = [request for request in self.running if not request.is_prefill_chunk]
        prefills = len(self.running) - len(streams)
        chunk = max(SHARED_CHUNK_TOKENS // max(prefills, 1), _LEAST_CHUNK_TOKENS)
        has_graphs = self.graphed_tokens >= _LEAST_GRAPHED_TOKENS
        takes_turns = bool(streams) and has_graphs and self._has_one_prompt(prefills)
        self._was_prompts_turn = takes_turns and not self._was_prompts_turn
        if self._was_prompts_turn:
            chunk = self.graphed_tokens
            for request in streams:
                request.next_decode_eligible_step = self.current_step + 2
        self.scheduler_config.long_prefill_token_threshold = chunk if streams else 0
        return super().schedule(throttle_prefills or (takes_turns and not self._was_prompts_turn))


def _longest_graphed_prefill(worker: Any) -> int:
    return getattr(getattr(worker.model_runner, "cudagraph_manager", None), "longest_prefill", 0)


def _asking_the_workers(initialize: Any, core: Any, *args: Any) -> Any:
    """They capture their graphs as the cache is set up, and the scheduler is made after that."""
    config = initialize(core, *args)
    SharingScheduler.graphed_tokens = min(core.collective_rpc(_longest_graphed_prefill))
    return config


def install() -> None:
    """Until vLLM tells its scheduler which steps have graphs."""
    patching.wrap(EngineCore, "_initialize_kv_caches")(_asking_the_workers)
