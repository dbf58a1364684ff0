#pragma once

#include "common/prefetch.h"
#include "common/ptx.cuh"

// Every thread of `blocks` blocks calls this.
__device__ __forceinline__ void prefetch(const Prefetch& runs, int block, int blocks) {
  constexpr int kStride = 64;
#pragma unroll
  for (int run = 0; run < kPrefetchRuns; ++run) {
#pragma unroll 1
    for (int at = (block * blockDim.x + threadIdx.x) * kStride; at < runs.bytes[run];
         at += blocks * blockDim.x * kStride) {
      prefetch_to_l2(runs.starts[run] + at);
    }
  }
}
