// Reads a buffer and does nothing else: the time that no kernel reading those bytes can beat.
#include "common/ptx.cuh"
#include "sm70/read_floor.h"

extern "C" __global__ void read_floor(ReadFloorArgs args) {
  const long long first = 1ll * blockIdx.x * kReadFloorThreads * kReadFloorLoads + threadIdx.x;
  uint4 units[kReadFloorLoads] = {};
#pragma unroll
  for (int i = 0; i < kReadFloorLoads; ++i) {
    const long long at = first + i * kReadFloorThreads;
    if (at < args.units) units[i] = load_streaming(static_cast<const uint4*>(args.bytes) + at);
  }
  unsigned folded = 0;
#pragma unroll
  for (const uint4& unit : units) folded ^= unit.x ^ unit.y ^ unit.z ^ unit.w;
  // Keeps the loads alive, and on random bytes almost never writes.
  if (folded == kAllLanes) atomicAdd(args.checksum, 1);
}
