// out = round(sum over the ranks of round(a + b)), in rank order. Four lanes share a unit, and
// each swaps it with one peer.
#include "common/peer_links.cuh"
#include "common/units.cuh"
#include "sm70/sum2.h"

template <class Type>
__device__ __forceinline__ void sum2(const Sum2Args& args) {
  constexpr int kBlockUnits = kSum2Threads / kMaxRanks;
  const int peer = threadIdx.x % kMaxRanks, ranks = args.links.ranks;
#pragma unroll 1
  for (int first = blockIdx.x * kBlockUnits; first < args.units; first += gridDim.x * kBlockUnits) {
    const int unit = first + threadIdx.x / kMaxRanks;
    const bool live = unit < args.units && peer < ranks;
    uint4 theirs = {};
    if (live) {
      const Link link(args.links, unit, peer);
      const uint4 a = load_unit(args.a, unit), b = load_unit(args.b, unit);
      theirs = link.swap(
          make_unit<Type>([&](int i) { return value_of<Type>(a, i) + value_of<Type>(b, i); }));
    }
    const uint4 total = make_unit<Type>([&](int i) {
      const float value = value_of<Type>(theirs, i);
      float sum = __shfl_sync(kAllLanes, value, 0, kMaxRanks);
#pragma unroll
      for (int rank = 1; rank < kMaxRanks; ++rank) {
        const float addend = __shfl_sync(kAllLanes, value, rank, kMaxRanks);
        if (rank < ranks) sum += addend;
      }
      return sum;
    });
    if (live && peer == 0) store_unit(args.out, unit, total);
  }
}

extern "C" __global__ void sum2_float16(const __grid_constant__ Sum2Args args) { sum2<Fp16>(args); }
extern "C" __global__ void sum2_bfloat16(const __grid_constant__ Sum2Args args) {
  sum2<Bf16>(args);
}
