"""The GDN states at blocks' ends from which a conversation can go on after an edit.

They are cached blocks like any other, so they never take room from a running request.
"""

from collections.abc import Sequence
from typing import Any

from vllm.v1.request import Request


def reorder(pool: Any, request: Request, groups: list[int], origin: int, apart: int) -> None:
    """After a turn, which used none but the last of its conversation's states.

    That one and those so many tokens `apart`, if any, count as used. The others are evicted first,
    except within the first prompt, where another conversation may branch off.
    """
    found = [
        ((at + 1) * pool.hash_block_size, states)
        for at, each in enumerate(request.block_hashes)
        if (states := pool.get_cached_block(each, groups))
    ]
    for length, states in found:
        if length == found[-1][0] or (apart and length % apart == 0):
            pool.touch(states)
            pool.free_blocks(states)
        elif length > origin:
            pool.deprioritize_blocks(states)


def evict(pool: Any, hashes: Sequence[Any], groups: Sequence[int]) -> None:
    """Every copy of every block with one of these hashes."""
    for each in hashes:
        for group in groups:
            while blocks := pool.get_cached_block(each, [group]):
                pool.evict_blocks({blocks[0].block_id})
