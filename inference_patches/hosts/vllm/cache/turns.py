"""The scheduler's part: where a GDN state is kept, and which one a request starts from.

A state is overwritten by each step, and an async scheduler runs a step past a reply's end. So the
state is copied between steps, near the prompt's end and then often enough that the last copy is
near the reply's. The worker does that through vLLM's own block copies.
"""

import dataclasses
import itertools
from typing import Any, NamedTuple

from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core.kv_cache_utils import KVCacheBlock, KVCacheBlockCopy
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import MambaManager
from vllm.v1.request import Request, RequestStatus

from inference_patches.hosts.vllm.cache import kept_states, offloading, tails
from inference_patches.hosts.vllm.cache.tails import Turn
from inference_patches.plan.prefix_cache import state_interval

MOST_RECOMPUTED = 32


class _Step(NamedTuple):
    """A request's latest. It leaves the state behind its last token that is not a draft."""

    tokens: int
    drafts: int
    state: int | None  # that state's position, unless it waits for an earlier step's tokens


@dataclasses.dataclass
class _Progress:
    turn: Turn
    earlier: Turn | None  # the one that it goes on from
    kept: int  # the last position from which a later turn could start
    step: _Step | None = None


class TurnScheduler(Scheduler):
    def __init__(self, vllm_config: Any, kv_cache_config: Any, *args: Any, **kwargs: Any) -> None:
        config = vllm_config.cache_config
        self._has_states = config.enable_prefix_caching and kv_cache_config.has_mamba_layers
        if self._has_states and kv_cache_config.prefix_cache_retention_interval == 0:
            apart = state_interval(kwargs["block_size"])
            kv_cache_config.prefix_cache_retention_interval = apart
        super().__init__(vllm_config, kv_cache_config, *args, **kwargs)
        cache = self.kv_cache_manager
        self._apart: int = kv_cache_config.prefix_cache_retention_interval or self.block_size
        self._pool, self._host_pool = cache.block_pool, offloading.host_pool(self.connector)
        managers = cache.coordinator.single_type_managers
        self._state_groups = [m.kv_cache_group_id for m in managers if isinstance(m, MambaManager)]
        self._tails = tails.Tails(cache, get_hash_fn_by_name(config.prefix_caching_hash_algo))
        self._has_tails = (
            self._has_states and tails.are_possible(cache) and not config.use_replayssm
        )
        self._progress: dict[str, _Progress] = {}

    def _takes_tails(self, request: Request) -> bool:
        is_plain = self._has_tails and request.sampling_params and not request.resumable
        return bool(is_plain and self._tails.has_room_to_resume(request))

    def _get_local_prefix_cache_hit(self, request: Request, most: int | None = None) -> Any:
        blocks, length, junction, diverges = super()._get_local_prefix_cache_hit(request, most)
        if self._takes_tails(request):
            for tail, _ in self._tails.along(request, request.get_max_cache_hit_length(most)):
                if tail.length <= length:
                    break
                if (longer := self._tails.hit(request, tail)) is not None:
                    return longer, tail.length, junction if junction > tail.length else 0, False
        return blocks, length, junction, diverges

    def _mamba_block_aligned_split(self, request: Request, tokens: int, *hits: int) -> int:
        """A chunk leaves a state only where it ends."""
        start = request.num_computed_tokens + sum(hits)
        if start >= max(request.num_prompt_tokens, request.num_tokens - 1):
            return tokens
        stops = [start + super()._mamba_block_aligned_split(request, tokens, *hits)]
        if self._apart > self.block_size:
            stops.append((start // self._apart + 1) * self._apart)
        # The prompt's last token may come back merged with what follows it. Alone, it runs as a
        # decode step, in a graph.
        last = request.num_prompt_tokens - 1
        progress = self._progress.get(request.request_id)
        kept = progress.kept if progress else start
        if self._takes_tails(request) and start < last and self._is_due(last + 1, kept, last):
            stops.append(last)
        return int(min(stops) - start)

    def _is_due(self, end: int, kept: int, position: int) -> bool:
        """Whether a text that ends at `end` needs a state at `position`. vLLM keeps a block's."""
        return end - max(kept, position - position % self.block_size) > MOST_RECOMPUTED

    def _wanted_state(self, request: Request, progress: _Progress, in_flight: int) -> int | None:
        """The position of the state that the request's latest step leaves, if it should be kept."""
        if (step := progress.step) is None or not self._takes_tails(request):
            return None
        position = step.state
        if position is None and in_flight == step.tokens:
            position = request.num_tokens
        if position is None or position < request.num_prompt_tokens - 1:
            return None
        # A step that reaches a block's end moves the state. The last before such steps is their
        # only chance.
        left = -position % self.block_size
        if left <= step.drafts or not self._tails.can_end(request, position):
            return None
        is_last_chance = left <= 2 * (1 + self.num_spec_tokens)
        end = position + (left if is_last_chance else 1 + step.drafts)
        return position if self._is_due(end, progress.kept, position) else None

    def _running_states(self, request: Request, position: int) -> list[KVCacheBlock]:
        tables = (m.req_to_blocks[request.request_id] for m in self._tails.state_managers)
        return [table[position // self.block_size] for table in tables]

    def _keep(
        self, request: Request, progress: _Progress, position: int, states: list[KVCacheBlock]
    ) -> None:
        tail, progress.kept = self._tails.add(request, position, states), position
        if position < request.num_prompt_tokens:
            progress.turn.prompt_tail = tail
            return
        if progress.turn.reply_tail:
            self._tails.drop(progress.turn.reply_tail)
        progress.turn.reply_tail = tail

    def _copy_state(self, request: Request, progress: _Progress, position: int, step: Any) -> None:
        """Ahead of the `step` that was just scheduled, into blocks that no request needed."""
        copies = step.kv_cache_block_copies or []
        # One launch makes all of a step's copies, so none may overwrite another's source. And a
        # tail must not evict the state that stands in for it.
        others = [self._pool.blocks[block] for copy in copies for block in copy]
        others += self._tails.states_at_last_blocks_end(request, position)
        self._pool.touch(others)
        sources = self._running_states(request, position)
        if self._pool.get_num_free_blocks() >= len(sources):
            states = self._pool.get_new_blocks(len(sources))
            pairs = zip(sources, states, strict=True)
            ours = [KVCacheBlockCopy(source.block_id, state.block_id) for source, state in pairs]
            step.kv_cache_block_copies = copies + ours
            self._keep(request, progress, position, states)
            self._free_cow_retained_blocks(states, self.sched_step_seq)
        self._pool.free_blocks(others)

    def _begin(self, request: Request, cached: int) -> _Progress:
        progress = _Progress(Turn(request.num_prompt_tokens), None, cached)
        for tail, earlier in itertools.islice(self._tails.along(request, cached), 1):
            # The tail that it starts from is its prompt's, unless it keeps a later one.
            progress.turn = Turn(earlier.origin, tail if tail.length == cached else None)
            if tail.length < request.num_prompt_tokens - 1:  # else it is the same turn again
                progress.earlier = earlier
        self._progress[request.request_id] = progress
        return progress

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        scheduled = super().schedule(*args, **kwargs)
        for name, tokens in scheduled.num_scheduled_tokens.items():
            request = self.requests[name]
            if not (progress := self._progress.get(name)):
                progress = self._begin(request, request.num_computed_tokens - tokens)
            in_flight = request.num_in_flight_tokens - tokens
            if position := self._wanted_state(request, progress, in_flight):
                self._copy_state(request, progress, position, scheduled)
            drafts = len(scheduled.scheduled_spec_decode_tokens.get(name, ()))
            state = request.num_computed_tokens - drafts
            progress.step = _Step(tokens, drafts, state if state <= request.num_tokens else None)
        return scheduled

    def _update_request_with_output(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        progress = self._progress.get(request.request_id)
        if progress and progress.step and not request.num_in_flight_tokens:
            progress.step = progress.step._replace(state=request.num_tokens)
        return super()._update_request_with_output(request, *args, **kwargs)

    def _leave_tails(self, request: Request, progress: _Progress) -> None:
        is_settled = request.is_finished() and not request.num_in_flight_tokens
        if is_settled and (position := self._wanted_state(request, progress, 0)):
            self._keep(request, progress, position, self._running_states(request, position))
        self._tails.publish(request, progress.turn)
        for tail in progress.earlier.tails if progress.earlier else ():
            if tail is not progress.turn.prompt_tail:
                self._tails.demote(tail)

    def _forget(self, request: Request) -> None:
        """An overflow in prefill reaches earlier tokens too, in whichever cache they stand."""
        keys = [tail.key for tail, _ in self._tails.along(request, request.num_tokens)]
        groups = range(len(self.kv_cache_config.kv_cache_groups))
        for pool in filter(None, (self._pool, self._host_pool)):
            kept_states.evict(pool, [*request.block_hashes, *keys], groups)

    def _free_request_blocks(self, request: Request) -> None:
        progress = self._progress.pop(request.request_id, None)
        if progress and request.status == RequestStatus.FINISHED_ERROR:
            for tail in progress.turn.tails:
                self._tails.drop(tail)
            self._forget(request)
        elif progress and self._has_states:
            # With a second cache, the card's room is better spent on other conversations.
            along = request, self._state_groups, progress.turn.origin
            kept_states.reorder(self._pool, *along, 0 if self._host_pool else self._apart)
            if self._host_pool:
                kept_states.reorder(self._host_pool, *along, self._apart)
            self._leave_tails(request, progress)
        super()._free_request_blocks(request)
