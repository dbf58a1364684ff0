"""For --scheduler-cls: a request's `depth` fixes its steps' drafts, so one server has them all."""

from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler


class Scripted(AsyncScheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._choose, self.depth_policy.choose = self.depth_policy.choose, self._choose_as_asked

    def _choose_as_asked(self, requests: Any, *rest: Any) -> Any:
        scripts = (self.requests[name].sampling_params.extra_args or {} for name in requests)
        return next(scripts, {}).get("depth", self._choose(requests, *rest))
