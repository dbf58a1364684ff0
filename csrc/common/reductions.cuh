// Reductions, each with one fixed order.
#pragma once

#include "common/ptx.cuh"
#include "common/warp.h"

// Every lane gets the sum over the lanes whose index differs in the bits below 2 * kFirstMask.
template <int kFirstMask>
__device__ __forceinline__ float butterfly_sum(float value) {
#pragma unroll
  for (int mask = kFirstMask; mask > 0; mask /= 2) value += __shfl_xor_sync(kAllLanes, value, mask);
  return value;
}

// Sums four values over the four lanes that differ in bits 2 * kMask and kMask, in three shuffles
// instead of eight. A lane gets the sum of value number (lane / kMask) % 4.
template <int kMask>
__device__ __forceinline__ float scatter_sums(const float (&v)[4], int lane) {
  const bool upper = lane & 2 * kMask, odd = lane & kMask;
  const float a =
      (upper ? v[2] : v[0]) + __shfl_xor_sync(kAllLanes, upper ? v[0] : v[2], 2 * kMask);
  const float b =
      (upper ? v[3] : v[1]) + __shfl_xor_sync(kAllLanes, upper ? v[1] : v[3], 2 * kMask);
  return (odd ? b : a) + __shfl_xor_sync(kAllLanes, odd ? a : b, kMask);
}

// The two halves of a block's sum, with a __syncthreads() between them.
__device__ __forceinline__ void leave_warp_sum(float* partials, float value) {
  value = butterfly_sum<kWarpSize / 2>(value);
  if (threadIdx.x % kWarpSize == 0) partials[threadIdx.x / kWarpSize] = value;
}

__device__ __forceinline__ float sum_of_warps(const float* partials) {
  const int lane = threadIdx.x % kWarpSize;
  return butterfly_sum<kWarpSize / 2>(lane * kWarpSize < blockDim.x ? partials[lane] : 0.0f);
}
