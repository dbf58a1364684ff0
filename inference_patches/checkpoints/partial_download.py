"""Finds the zeros that an unfinished download leaves in a file of full size.

Weights can be zero on purpose too, but then a whole tensor is, or the padding of a vocabulary. A
download stops wherever it was, which is inside a tensor.
"""

import mmap
import re
from collections.abc import Callable, Iterator

from inference_patches.checkpoints.shards import Shard
from inference_patches.errors import CheckpointError

_SHORTEST = 32 << 10
_MOST_PROBES = 1024  # of a file, which a disk answers in seconds
_PROBE = bytes(4 << 10)
_CHANCE_ZEROS = 64  # bytes at a neighbour's edge
_VOCABULARY = re.compile(r"embed|lm_head|wte")
_PADDING_SHARE = 0.1


def _zeros_around(data: mmap.mmap, start: int) -> range:
    stop, step = start, len(_PROBE)
    while data[stop : stop + step] == _PROBE:
        stop += step
    while start >= step and data[start - step : start] == _PROBE:
        start -= step
    before, after = data[max(0, start - step) : start], data[stop : stop + step]
    start -= len(before) - len(before.rstrip(b"\0"))
    return range(start, stop + len(after) - len(after.lstrip(b"\0")))


def _runs_of_zeros(data: mmap.mmap) -> Iterator[range]:
    stride, run = max(_SHORTEST // 2, len(data) // _MOST_PROBES), range(0)
    for at in range(len(data) - len(_PROBE), 0, -stride):
        is_new = at not in run and data[at : at + len(_PROBE)] == _PROBE
        if is_new and len(run := _zeros_around(data, at)) >= _SHORTEST:
            yield run


def _suspects(run: range, spans: dict[str, range], file_bytes: int) -> list[str]:
    """The tensors in which these zeros cannot have been saved."""
    zeros = {n: min(run.stop, s.stop) - max(run.start, s.start) for n, s in spans.items()}
    shares = {
        name: count / len(spans[name]) for name, count in zeros.items() if count > _CHANCE_ZEROS
    }
    modules = {name.rpartition(".")[0] for name in shares}
    is_tail = run.stop == file_bytes and (len(modules) > 1 or shares == dict.fromkeys(spans, 1))
    is_cut = any(
        share < 1 and not (_VOCABULARY.search(name) and share <= _PADDING_SHARE)
        for name, share in shares.items()
    )
    return list(shares) if is_tail or is_cut else []


def check(shard: Shard, is_loaded: Callable[[str], bool]) -> None:
    spans, taken = shard.spans(), set(shard.taken)
    with shard.mapped() as data:
        data.madvise(mmap.MADV_RANDOM)
        for run in _runs_of_zeros(data):
            for name in _suspects(run, spans, len(data)):
                if name in taken and is_loaded(name):
                    raise CheckpointError(
                        f"{shard.file} holds only zeros for {len(run):,} bytes from {name} on, as "
                        "an unfinished download does. Delete it and download it again."
                    )
