"""Prefills in small chunks while other requests decode, since they wait for each chunk."""

from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler

# Each chunk dequantizes the weights, which on a V100 costs as much as about 200 tokens.
SHARED_CHUNK_TOKENS = 320
_LEAST_CHUNK_TOKENS = 64  # the threshold would also cut a step of drafts


class SharingScheduler(Scheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._chooses_threshold = not self.scheduler_config.long_prefill_token_threshold

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        if self._chooses_threshold:
            prefills = sum(request.is_prefill_chunk for request in self.running)
            share = max(SHARED_CHUNK_TOKENS // max(prefills, 1), _LEAST_CHUNK_TOKENS)
            others_decode = prefills < len(self.running)
            self.scheduler_config.long_prefill_token_threshold = share if others_decode else 0
        return super().schedule(*args, **kwargs)
