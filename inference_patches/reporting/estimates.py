"""What our model of a V100 expects of the main benchmarks' cases."""

import re

from inference_patches.serving import v100_model
from inference_patches.serving.v100_model import Matrix

_FP8, _NVFP4 = 1, 9 / 16  # bytes a weight
_LINEARS = {
    "qkvz": (4096 * 5120, _FP8),
    "out": (5120 * 1536, _FP8),
    "qkv": (3584 * 5120, _FP8),
    "gate_up": (8704 * 5120, _NVFP4),
    "down": (5120 * 4352, _NVFP4),
    "lm_head": (62080 * 5120, _FP8),
}


def v100_microseconds(case: str) -> tuple[float, float] | None:
    if (linear := re.fullmatch(r"(\w+) M=([18])", case)) and linear[1] in _LINEARS:
        (weights, size), rows = _LINEARS[linear[1]], int(linear[2])
        return v100_model.span(lambda rates: rates.linear(Matrix(weights, weights * size), rows))
    if attention := re.fullmatch(r"(?:decode|verify (8) at) (\d+)K", case):
        rows, cache_bytes = int(attention[1] or 1), int(attention[2]) << 20  # 1 KiB a token
        return v100_model.span(lambda rates: rates.attention(cache_bytes, rows))
    return v100_model.span(lambda rates: rates.all_reduce) if case == "all-reduce + norm" else None
