// The fixed tree of adjacent pairs, over a row that up to a warp of lanes share.
//
// The build turns FMA contraction off, so each product and sum here is rounded on its own.
#pragma once

#include "common/ptx.cuh"
#include "dsv4/dsv4_rms.h"
#include "dsv4/values.cuh"

// Rising masks pair adjacent lanes first. Addition commutes, so all lanes get the same bits.
__device__ __forceinline__ float tree_over_lanes(float value, int lanes) {
#pragma unroll
  for (int mask = 1; mask < kWarpSize; mask *= 2) {
    if (mask < lanes) value += __shfl_xor_sync(kAllLanes, value, mask);
  }
  return value;
}

// kWidth is the head's, for which the loops unroll and x is read once, or 0 for any other.
template <int kWidth>
struct RowShape {
  int any_width;

  __device__ __forceinline__ int width() const { return kWidth ? kWidth : any_width; }
  __device__ __forceinline__ int lanes() const { return min(width() / kUnitValues, kWarpSize); }

  // Calls visit(column) for each eight values that this lane holds.
  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
    const int first = (threadIdx.x & lanes() - 1) * kUnitValues;
#pragma unroll(kWidth ? kWidth / kRmsChunk : 1)
    for (int start = 0; start < width(); start += kRmsChunk) visit(start + first);
  }

  // The tree's mean of terms(column).
  template <class Terms>
  __device__ __forceinline__ float mean(Terms terms) const {
    const auto chunk_sum = [&](int column) {
      const Values values = terms(column);
      const float* at = values.at;
      return tree_over_lanes(
          ((at[0] + at[1]) + (at[2] + at[3])) + ((at[4] + at[5]) + (at[6] + at[7])), lanes());
    };
    float sum = 0.0f;
    if constexpr (kWidth == 2 * kRmsChunk) {
      const int first = threadIdx.x % kWarpSize * kUnitValues;
      sum = chunk_sum(first) + chunk_sum(first + kRmsChunk);
    } else {
      // Lane c keeps the sum of chunk c, and the tree goes on over those lanes.
      const int chunks = max(width() / kRmsChunk, 1);
      for_each([&](int column) {
        const float chunk = chunk_sum(column);
        if (column / kRmsChunk == (threadIdx.x & chunks - 1)) sum = chunk;
      });
      sum = tree_over_lanes(sum, chunks);
    }
    return sum * __frcp_rn(width());
  }

  template <class Load>
  __device__ __forceinline__ float inverse_rms(Load x, float eps) const {
    const auto squares = [&](int column) {
      const Values values = x(column);
      return Values::of([&](int i) { return values.at[i] * values.at[i]; });
    };
    return rsqrtf(mean(squares) + eps);  // torch.rsqrt's own function
  }
};
