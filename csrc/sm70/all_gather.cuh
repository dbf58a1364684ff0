// Every rank's rows side by side, bit for bit. A warp swaps 32 units with one peer, in the cells
// of the all-reduce.
#include "common/rank_sum.cuh"
#include "sm70/all_gather.h"

extern "C" __global__ void all_gather(const __grid_constant__ AllGatherArgs args) {
  constexpr int kUnitWords = 4;
  const int peer = threadIdx.y, cell = blockIdx.x * kWarpSize + threadIdx.x;
  const int words = args.rows * args.width;
#pragma unroll 1
  for (int first = cell * kUnitWords; first < words; first += gridDim.x * kWarpSize * kUnitWords) {
    const WarpLink link(args.links, cell, peer);
    const auto own = [&](int i) { return first + i < words ? args.x[first + i] : 0u; };
    const uint4 unit = link.swap({own(0), own(1), own(2), own(3)});
    const unsigned theirs[] = {unit.x, unit.y, unit.z, unit.w};
#pragma unroll
    for (int i = 0; i < kUnitWords; ++i) {
      const int row = (first + i) / args.width, column = (first + i) % args.width;
      if (row < args.rows) args.out[(row * blockDim.y + peer) * args.width + column] = theirs[i];
    }
  }
}
