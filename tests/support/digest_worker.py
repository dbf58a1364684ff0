"""A worker whose blocks hold digests of the text that their keys or states would come from.

A request fails the test if it reads one that is not of its own text.
"""

import collections
import itertools
import random
from dataclasses import dataclass, field

END, STATE_GROUPS = 0, 3


class WrongCacheError(AssertionError):
    pass


@dataclass(frozen=True)
class Rig:
    block: int = 832
    blocks: int = 400
    host_blocks: int = 0
    drafts: int = 3
    has_draft_slots: bool = False  # a state for each draft, as vLLM's own GDN kernels keep
    is_async: bool = True
    chunk: int = 2048
    graphed: int = 0  # the longest prefill for which the workers have a graph

    @property
    def context(self):
        """As long as vLLM allows."""
        states = STATE_GROUPS * (2 + self.drafts * self.has_draft_slots)
        return (self.blocks - 1 - states) * self.block


@dataclass
class Job:
    name: str
    prompt: list
    reply: list
    salt: str | None = None
    overflows: bool = False
    received: list = field(default_factory=list)
    cached: int | None = None
    is_done: bool = False

    def __post_init__(self):
        # A worker goes on past the end, until the scheduler has seen it.
        self.text = self.prompt + self.reply + random.Random(self.name).choices(range(1, 9), k=40)
        chained = itertools.accumulate(self.text, lambda *both: hash(both), initial=hash(self.salt))
        self.digests = list(chained)  # by the number of tokens


class Worker:
    def __init__(self, rig, jobs, chance):
        self.rig, self.jobs, self.chance = rig, jobs, chance
        self.card, self.host = collections.defaultdict(dict), {}
        self.tables, self.computed, self.left, self.known = {}, {}, {}, {}
        self.transfers = collections.deque()
        self.copied_blocks = 0

    def _expect(self, block, place, digest):
        if (found := self.card[block].get(place)) != digest:
            raise WrongCacheError(f"block {block} has {found} at {place}, not {digest}")

    def _check_keys(self, name):
        size, digests = self.rig.block, self.jobs[name].digests
        for at in range(self.computed[name]):
            self._expect(self.tables[name][-1][at // size], at % size, digests[at + 1])

    def _advance(self, name, tokens, drafts):
        job, size, start = self.jobs[name], self.rig.block, self.computed[name]
        *states, keys = self.tables[name]
        if name not in self.left:
            self._check_keys(name)
            self.left[name] = (start - 1) // size, start
        column, position = self.left[name]
        for group, table in enumerate(states * bool(start)):
            self._expect(table[column], group, job.digests[position])

        end = start + tokens - self.chance.choice((0, self.chance.randint(0, drafts)))
        digests = collections.defaultdict(lambda: "NaN") if job.overflows else job.digests
        for at in range(start, start + tokens):
            self.card[keys[at // size]][at % size] = digests[at + 1] if at < end else "rejected"
        column, position = (start + tokens - 1) // size, start + tokens - drafts
        for group, table in enumerate(states):
            for slot in table[column : column + 1 + drafts * self.rig.has_draft_slots]:
                self.card[slot] = {group: "of a draft"}
            self.card[table[column]] = {group: digests[position]}
            if position <= (edge := end // size * size):
                self.card[table[edge // size - 1]] = {group: digests[edge]}
        if position <= end == (column + 1) * size:
            position = end
        self.computed[name], self.left[name] = end, (column, position)
        if job.overflows:  # it reads what it wrote
            job.digests = job.digests[: start + 1] + ["NaN"] * len(job.text)
        known = len(job.prompt) + self.known[name]
        return job.text[start + tokens - drafts : end + 1] if end >= known else []

    def transfer(self, meta):
        """A copy takes some steps, in which neither of its ends may change."""
        if meta.store_gpu_blocks:
            held = [dict(self.card[block]) for block in meta.store_gpu_blocks]
            self.transfers.append((meta, held, None))
        if meta.load_cpu_blocks:
            self.transfers.append((meta, None, meta.load_event_to_reqs[meta.load_event]))
        stored, loaded = {}, set()
        while self.transfers and self.chance.random() < 0.6:
            meta, held, names = self.transfers.popleft()
            if held:
                assert held == [self.card[block] for block in meta.store_gpu_blocks]
                self.host.update(zip(meta.store_cpu_blocks, held, strict=True))
                stored[meta.store_event] = 1
            else:
                for source, target in zip(meta.load_cpu_blocks, meta.load_gpu_blocks, strict=True):
                    self.card[target] = dict(self.host[source])
                loaded.update(names)
        return stored, loaded

    def run(self, step):
        """Returns each request's sampled tokens."""
        for new in step.scheduled_new_reqs:
            name = new.req_id
            self.tables[name] = [list(table) for table in new.block_ids]
            self.computed[name] = new.num_computed_tokens
            self.left.pop(name, None)
            self.known[name] = len(new.prefill_token_ids) - len(self.jobs[name].prompt)
            if self.jobs[name].cached is None:
                self.jobs[name].cached = new.num_computed_tokens
        running = step.scheduled_cached_reqs
        for name, added in zip(running.req_ids, running.new_block_ids, strict=True):
            for table, blocks in zip(self.tables[name], added or (), strict=False):
                table += blocks
        for block in step.new_block_ids_to_zero or ():
            self.card[block] = {}
        copies = step.kv_cache_block_copies or ()
        assert not {source for source, _ in copies} & {target for _, target in copies}
        self.card.update({target: dict(self.card[source]) for source, target in copies})
        self.copied_blocks += len(copies)

        drafts = step.scheduled_spec_decode_tokens
        return {
            name: self._advance(name, tokens, len(drafts.get(name, ())))
            for name, tokens in step.num_scheduled_tokens.items()
        }
