"""Our one model of a V100's speed, for `doctor` and `report`. See docs/design/estimates.md.

Every estimate is a range. Its fast end scales our kernels' times on Hopper, and its slow end takes
the rates that other engines' authors have measured on V100s.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from inference_patches.runtime.ranks.topology import Link, Wiring

_FLAT_ROWS = 8
_NARROW_BYTES = 0.8  # a weight; below it, decoding is a larger share of the work
_DRAM = 850e3
_NCCL_US = 28  # a token's sum, with the norm
_HOP_US = {Link.NVLINK: 1.5, Link.PCIE: 2.5, Link.HOST: 6}
_SENDING_US = 1.7  # a token's packets to one peer, on PCIe


class Matrix(NamedTuple):
    """One rank's share."""

    weights: float
    bytes: float


@dataclass(frozen=True)
class Rates:
    """Times in µs, and rates in bytes or operations a µs."""

    wide_weights: float
    narrow_weights: float
    launch: float  # with its ramp and tail, unless the rates have those
    batch_launch: float
    row_growth: float  # for each row past the flat ones
    gdn_step: float
    attention_step: float
    cache: float
    all_reduce: float  # with the norm, and no link
    experts_step: float
    hyper_connection: float
    draft_step: float  # choosing a token, and the ranks' gathers
    matmul: float
    experts_matmul: float
    nccl: Mapping[Link, float]  # of a prefill's all-reduce, by the slowest link

    def reading(self, matrix: Matrix, rows: int) -> float:
        is_narrow = matrix.bytes < _NARROW_BYTES * matrix.weights
        rate = self.narrow_weights if is_narrow else self.wide_weights
        return matrix.bytes / rate * (1 + self.row_growth * max(0, rows - _FLAT_ROWS))

    def linear(self, matrix: Matrix, rows: int) -> float:
        return self.reading(matrix, rows) + (self.launch if rows == 1 else self.batch_launch)

    def gdn(self, state_bytes: int, rows: int) -> float:
        """It reads and writes one state, and so does the replay of its drafts."""
        return self.gdn_step + (2 if rows == 1 else 4) * state_bytes / self.wide_weights

    def attention(self, cache_bytes: float, rows: int) -> float:
        return self.attention_step * (1 if rows == 1 else 2) + cache_bytes / self.cache

    def summing(self, wiring: Wiring | None) -> float:
        """`wiring` is the peer channel's, if there is one."""
        if wiring is None:
            return _NCCL_US
        slowest = _HOP_US[wiring.slowest_link]
        if wiring.nvlink_pairs:
            return self.all_reduce + _HOP_US[Link.NVLINK] + slowest + _SENDING_US
        far = sum(wiring.link(0, peer) is not Link.NVLINK for peer in range(1, wiring.ranks))
        return self.all_reduce + slowest + far * _SENDING_US

    def prefill_linear(self, matrix: Matrix, chunk: int) -> float:
        """For each token. Packed weights are dequantised once a chunk, for cuBLAS."""
        is_packed = matrix.bytes < 2 * matrix.weights
        moved = matrix.bytes + 2 * matrix.weights if is_packed else 0
        return 2 * matrix.weights / self.matmul + moved / _DRAM / chunk

    def streaming(self, size: float) -> float:
        return size / self.wide_weights


FAST = Rates(
    wide_weights=_DRAM,
    narrow_weights=_DRAM,
    launch=3.0,
    batch_launch=5.3,
    row_growth=0.016,
    gdn_step=6,
    attention_step=10,
    cache=790e3,
    all_reduce=4.7,
    experts_step=12.5,
    hyper_connection=14.4,
    draft_step=260,
    matmul=85e6,
    experts_matmul=22e6,
    nccl={Link.NVLINK: 100e3, Link.PCIE: 8e3, Link.HOST: 5e3},
)
SLOW = Rates(
    wide_weights=712e3,
    narrow_weights=616e3,
    launch=1.3,
    batch_launch=1.3,
    row_growth=0.04,
    gdn_step=15,
    attention_step=10,
    cache=410e3,
    all_reduce=10.5,
    experts_step=45,
    hyper_connection=19.6,
    draft_step=350,
    matmul=74e6,
    experts_matmul=19e6,
    nccl={Link.NVLINK: 73e3, Link.PCIE: 2.07e3, Link.HOST: 2.07e3},
)


def span(estimate: Callable[[Rates], float]) -> tuple[float, float]:
    """The lower figure first. For a small kernel our own ramp can make the fast end the slower."""
    low, high = sorted(map(estimate, (FAST, SLOW)))
    return low, high
