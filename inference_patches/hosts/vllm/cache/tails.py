"""Prefix-cache entries that end inside a block.

A tail is a GDN state at some position, and the attention blocks that hold that position. They
stand in vLLM's block pool under one hash, so the pool evicts them as it does any cached block.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from vllm.v1.core import kv_cache_utils
from vllm.v1.core.kv_cache_utils import BlockHash, KVCacheBlock
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager
from vllm.v1.request import Request


class Tail(NamedTuple):
    length: int
    parent: BlockHash | None  # of the last whole block
    key: BlockHash
    states: Sequence[KVCacheBlock]  # one for each group of GDN layers


@dataclass
class Turn:
    """What one request leaves for the next of its conversation."""

    origin: int  # the length of the conversation's first prompt
    prompt_tail: Tail | None = None
    reply_tail: Tail | None = None

    @property
    def tails(self) -> list[Tail]:
        return [tail for tail in (self.prompt_tail, self.reply_tail) if tail]


def are_possible(cache: Any) -> bool:
    """A sliding window, or a cache of compressed keys, can only resume at a block's end."""
    managers = cache.coordinator.single_type_managers
    return {type(manager) for manager in managers} == {FullAttentionManager, MambaManager} and all(
        manager.block_size == cache.block_pool.hash_block_size
        and not getattr(manager, "has_prefill_checkpoint_blocks", False)
        for manager in managers
    )


def _cached_for(tail: Tail, blocks: Sequence[KVCacheBlock]) -> list[KVCacheBlock]:
    """Without those that the pool has handed out since, or that are cached as whole blocks."""
    cached = (block for block in blocks if block.block_hash)
    return [b for b in cached if kv_cache_utils.get_block_hash(b.block_hash) == tail.key]


class Tails:
    def __init__(self, cache: Any, hash_function: Any) -> None:
        self._cache, self._pool, self._hash = cache, cache.block_pool, hash_function
        self._block: int = self._pool.hash_block_size
        self._managers = cache.coordinator.single_type_managers
        self.state_managers = [m for m in self._managers if isinstance(m, MambaManager)]
        self._attention = [m for m in self._managers if not isinstance(m, MambaManager)]
        self._published: dict[BlockHash, tuple[Tail, Turn]] = {}

    def _parent(self, request: Request, length: int) -> BlockHash | None:
        return request.block_hashes[length // self._block - 1] if length >= self._block else None

    def _key(self, request: Request, length: int) -> BlockHash:
        start = length - length % self._block
        extras, _ = kv_cache_utils.generate_block_hash_extra_keys(request, start, length, 0)
        tokens = request.all_token_ids[start:length]
        parent = self._parent(request, length)
        return kv_cache_utils.hash_block_tokens(self._hash, parent, tokens, extras)

    def _insert(self, key: BlockHash, manager: Any, block: KVCacheBlock, length: int) -> None:
        grouped = kv_cache_utils.make_block_hash_with_group_id(key, manager.kv_cache_group_id)
        self._pool._insert_block_hash(grouped, block, num_tokens=length)

    def _blocks(self, key: BlockHash, managers: Sequence[Any]) -> list[KVCacheBlock]:
        groups = [manager.kv_cache_group_id for manager in managers]
        return self._pool.get_cached_block(key, groups) or []

    def states_at_last_blocks_end(self, request: Request, length: int) -> list[KVCacheBlock]:
        parent = self._parent(request, length)
        return self._blocks(parent, self.state_managers) if parent else []

    def can_end(self, request: Request, length: int) -> bool:
        """Some drafters hash a block only once several more tokens are known."""
        return length // self._block <= len(request.block_hashes)

    def add(self, request: Request, length: int, states: Sequence[KVCacheBlock]) -> Tail:
        """`states` hold the request's state behind so many tokens."""
        tail = Tail(length, self._parent(request, length), self._key(request, length), states)
        for manager, block in zip(self.state_managers, states, strict=True):
            self._insert(tail.key, manager, block, length)
        return tail

    def demote(self, tail: Tail) -> None:
        """It stays only until the pool needs a block."""
        blocks = [*tail.states, *self._blocks(tail.key, self._attention)]
        self._pool.deprioritize_blocks(_cached_for(tail, blocks))

    def drop(self, tail: Tail) -> None:
        """Its states are the next blocks to be handed out."""
        states = _cached_for(tail, tail.states)
        self._pool.touch(states)
        self._pool.evict_blocks({block.block_id for block in states})
        self._pool.free_blocks(states)

    def publish(self, request: Request, turn: Turn) -> None:
        """As the request gives up its blocks. vLLM would rehash one that went on to fill."""
        self._published = {
            key: entry
            for key, entry in self._published.items()
            if self._blocks(key, self.state_managers)
        }
        for tail in turn.tails:
            for manager in self._attention:
                block = manager.req_to_blocks[request.request_id][tail.length // self._block]
                self._insert(tail.key, manager, block, tail.length)
            self._published[tail.key] = tail, turn

    def along(self, request: Request, longest: int) -> Iterator[tuple[Tail, Turn]]:
        """Those that the request's tokens begin with, the longest first."""
        candidates = [
            (tail, turn)
            for tail, turn in self._published.values()
            if tail.length <= longest
            and self.can_end(request, tail.length)
            and tail.parent == self._parent(request, tail.length)
        ]
        key = functools.cache(functools.partial(self._key, request))
        candidates.sort(key=lambda entry: -entry[0].length)
        return (entry for entry in candidates if entry[0].key == key(entry[0].length))

    def hit(self, request: Request, tail: Tail) -> Any:
        """The blocks to start from, or None if any was evicted. vLLM copies the last on write."""
        if not (ends := self._blocks(tail.key, self._managers)):
            return None
        hashes = request.block_hashes[: tail.length // self._block]
        whole = [self._blocks(each, self._attention) for each in hashes]
        if not all(whole):
            return None
        groups = [[self._pool.null_block] * len(hashes) + [end] for end in ends]
        for at, manager in enumerate(self._attention):
            groups[manager.kv_cache_group_id][:-1] = [blocks[at] for blocks in whole]
        return self._cache.create_kv_cache_blocks(tuple(groups))

    def has_room_to_resume(self, request: Request) -> bool:
        """The blocks that it is copied from count too. A full context has none to spare."""
        attention = len(self._attention) * (request.num_tokens // self._block + 3)
        states = sum(3 + manager.num_speculative_blocks for manager in self.state_managers)
        return bool(attention + states < self._pool.num_gpu_blocks)
