"""What we expect of a V100 in the main benchmarks. None of it is measured on one.

A case reads its bytes at a V100's rate. What it took an H100 beyond reading grows with the clock.
"""

_V100_BYTES_PER_US, _H100_BYTES_PER_US = 850e3, 3170e3
_CLOCKS = 1.98 / 1.38
_FP8, _NVFP4 = 1, 9 / 16  # bytes a weight
_LAYER_BYTES = {
    "qkvz": 4096 * 5120 * _FP8,
    "out": 5120 * 1536 * _FP8,
    "qkv": 3584 * 5120 * _FP8,
    "gate_up": 8704 * 5120 * _NVFP4,
    "down": 5120 * 4352 * _NVFP4,
    "lm_head": 62080 * 5120 * _FP8,
}
# Bytes read, and µs on an H100 as docs/design/measurements.md has them.
_CASES = {
    **{
        f"{layer} M={tokens}": (_LAYER_BYTES[layer], time)
        for tokens, times in {
            1: (8.71, 4.67, 8.08, 11.0, 6.65, 102),
            8: (9.7, 5.4, 8.9, 13.05, 8.28),
        }.items()
        for layer, time in zip(_LAYER_BYTES, times, strict=False)
    },
    "decode 1K": (1 << 20, 6.74),
    "decode 32K": (32 << 20, 18.88),
    "decode 128K": (128 << 20, 53.01),
    "verify 8 at 32K": (32 << 20, 25.5),
    "verify 8 at 128K": (128 << 20, 64.47),
    "all-reduce + norm": (0, 3.25),
}


def v100_microseconds(case: str) -> float | None:
    if case not in _CASES:
        return None
    size, h100 = _CASES[case]
    return round(size / _V100_BYTES_PER_US + (h100 - size / _H100_BYTES_PER_US) * _CLOCKS, 1)
