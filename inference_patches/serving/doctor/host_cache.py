"""Sizes the second cache, in host memory. See docs/design/prefix-cache.md."""

import math

from inference_patches.runtime import host_memory
from inference_patches.serving.doctor.diagnosis import Diagnosis
from inference_patches.serving.doctor.sizing import Budget

_OPTION, _CHECK = "kv_offloading_size", "host cache"
_SHARE = 0.5  # of what the server leaves free
_TIMES_THE_CARDS = 4  # pinning takes time at each start
_STEP_GIB = 0.25


def check(diagnosis: Diagnosis, budget: Budget, server_bytes: int) -> None:
    """`server_bytes` is what the server takes of host memory otherwise, with its tables."""
    is_one_engine = diagnosis.given.get("data_parallel_size", 1) == 1
    if not (budget.context and budget.prefix_caching and is_one_engine):
        return
    free = max(0, host_memory.available_bytes() - server_bytes)
    size = diagnosis.given.get(_OPTION)
    if size is None and budget.footprint.index_bytes:
        message = "off, since it is untested with Flash-Next. See --kv-offloading-size"
        diagnosis.note(_CHECK, "ok", message)
        return
    if size is None:
        most = min(_SHARE * free, _TIMES_THE_CARDS * budget.ranks * budget.cache_bytes)
        size = math.floor(most / 2**30 / _STEP_GIB) * _STEP_GIB
        # It also has all that the cards have, so only what it holds beyond that is a gain.
        if budget.host_tokens(int(size * 2**30)) < budget.tokens_each(1):
            message = f"off, since {size:g} GiB of host memory would hold less than the cards do"
            diagnosis.note(_CHECK, "ok", message)
            return
        diagnosis.options[_OPTION] = size
    if not (math.isfinite(size) and 0 <= size * 2**30 <= free):
        message = (
            f"--kv-offloading-size asks for {size:g} GiB, and {free / 2**30:.2f} are free beside "
            "the server. Ask for less, or 0 for none."
        )
        diagnosis.note(_CHECK, "warning" if 0 < size < math.inf else "fault", message)
    elif size:
        diagnosis.model["host_cache_tokens"] = tokens = budget.host_tokens(int(size * 2**30))
        message = f"{tokens:,} tokens in {size:g} GiB. --kv-offloading-size sets that, and 0 is off"
        diagnosis.note(_CHECK, "ok", message)
