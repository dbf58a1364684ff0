// Warp reductions, each with one fixed order.
#pragma once

#include "common/ptx.cuh"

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
