// One token times a packed weight, on the FP32 cores.
//
// A thread keeps one group of x in registers while the block's quads stream past it. A row's order
// of summation depends on the block's width alone, and that on K alone, so neither the grid nor
// the kernel that this is inlined into can change a bit.
#pragma once

#include "common/quads.cuh"
#include "common/reductions.cuh"
#include "sm70/linear.h"

template <class Quad>
__device__ __forceinline__ float row_dot(const Quad& quad, int row,
                                         const float2 (&x)[HalfGroup::kPairs]) {
  float sum = 0.0f;
#pragma unroll
  for (int i = 0; i < HalfGroup::kPairs; ++i) {
    const float2 weights = to_floats(quad.pair(row, i));
    sum = fmaf(weights.y, x[i].y, fmaf(weights.x, x[i].x, sum));
  }
  if constexpr (Quad::kHasGroupScales) sum *= quad.group_scale(row);
  return sum;
}

// Computes `count` quads from quad `first`, and calls store(row, value) for each real row.
template <class Quad, class Store>
__device__ __forceinline__ void gemv(const PackedWeight& weight, const void* x_values, int first,
                                     int count, Store store) {
  constexpr int kMaxWarps = kGemvMaxThreads / kWarpSize;
  __shared__ float partials[kMaxWarps][kGemvMaxQuads * kQuadRows];
  const unsigned thread = threadIdx.x, lane = thread % kWarpSize, warp = thread / kWarpSize;
  const int row = first * kQuadRows + thread;
  float row_scale = 0.0f;
  __builtin_assume(weight.groups > 0 && count > 0);

#pragma unroll 1
  for (int pass_start = 0; pass_start < weight.groups; pass_start += blockDim.x) {
    // Threads past the end of K reread the last group and multiply it by zero.
    const bool live = pass_start + thread < weight.groups;
    const int group = live ? pass_start + thread : weight.groups - 1;
    Quad quad;
    quad.load(weight, first, group);
    const HalfGroup x_group = HalfGroup::load(x_values, group);
    // With the first weights: before the loop or after it, this would be a trip to DRAM of its own.
    if (pass_start + thread < count * kQuadRows) {
      row_scale = load_streaming(weight.row_scales + min(row, weight.rows - 1));
    }
    float2 x[HalfGroup::kPairs];
#pragma unroll
    for (int i = 0; i < HalfGroup::kPairs; ++i) x[i] = to_floats(live ? x_group.pair(i) : 0u);

#pragma unroll 1
    for (int step = 0; step < count; ++step) {
      const float dots[] = {row_dot(quad, 0, x), row_dot(quad, 1, x), row_dot(quad, 2, x),
                            row_dot(quad, 3, x)};
      // Into the same registers: more resident warps hide latency better than a second buffer.
      if (step + 1 < count) quad.load(weight, first + step + 1, group);
      const float sum = butterfly_sum<4>(scatter_sums<8>(dots, lane));
      float& partial = partials[warp][step * kQuadRows + lane / 8];
      if (lane % 8 == 0) partial = pass_start == 0 ? sum : partial + sum;
    }
  }
  __syncthreads();

  if (thread >= count * kQuadRows || row >= weight.rows) return;
  float sum = 0.0f;
#pragma unroll
  for (int other = 0; other < kMaxWarps; ++other) {
    if (other * kWarpSize < blockDim.x) sum += partials[other][thread];
  }
  store(row, __float2half(sum * Quad::kUndo * row_scale));
}

template <class Quad, class Store>
__device__ __forceinline__ void gemv_share(const PackedWeight& weight, const void* x,
                                           const QuadShare& share, int block, Store store) {
  gemv<Quad>(weight, x, block * share.base + min(block, share.extra),
             share.base + (block < share.extra), store);
}
