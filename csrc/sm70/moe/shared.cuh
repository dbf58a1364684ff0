// The shared expert's SwiGLU and down projection, for one token by the blocks of one row of the
// grid. A row's order of summation follows from K alone.
#pragma once

#include "sm70/linear/gemv.cuh"
#include "sm70/moe.h"

template <class RowGroup>
__device__ __forceinline__ void shared_down(const SharedArgs& args, int token,
                                            const HalfGroup* inner) {
  const PackedWeight& weight = args.down;
  const int lane = threadIdx.x % kSharedLanes, row_groups = weight.rows / kRowGroupSize;
  const int at_once = blockDim.x / kSharedLanes;
#pragma unroll 1
  for (int first = blockIdx.x * at_once; first < row_groups; first += gridDim.x * at_once) {
    const int wanted = first + threadIdx.x / kSharedLanes, index = min(wanted, row_groups - 1);
    const int row = index * kRowGroupSize + lane / 4;
    const float scale = __ldg(weight.row_scales + row);
    float sums[kRowGroupSize] = {};
#pragma unroll 1
    for (int group = lane; group < weight.groups; group += kSharedLanes) {
      RowGroup row_group;
      row_group.load(weight, index, group);
      const Dot<RowGroup> dot(inner[group]);
#pragma unroll
      for (int i = 0; i < kRowGroupSize; ++i) sums[i] += dot(row_group, i);
    }
    const float sum = butterfly_sum<2>(scatter_sums<4>(sums, lane)) * (scale * RowGroup::kUndo);
    if (lane % 4 == 0 && wanted < row_groups) {
      static_cast<__half*>(args.out)[token * weight.rows + row] = __float2half(sum);
    }
  }
}

// `inner` is shared memory for K values.
__device__ __forceinline__ void shared_expert(const SharedArgs& args, int token, HalfGroup* inner) {
  const __half* const gates = static_cast<const __half*>(args.gate_up) + 2 * token * args.width;
#pragma unroll 1
  for (int at = threadIdx.x; at < args.down.groups * kGroupSize; at += blockDim.x) {
    reinterpret_cast<__half*>(inner)[at] =
        at < args.width ? gated_value(gates[args.width + at], gates[at], true) : __float2half(0.0f);
  }
  __syncthreads();
#define SHARED_DOWN(name, RowGroup, ...) \
  case Format::name:                     \
    return shared_down<RowGroup>(args, token, inner);
  switch (args.format) { FOR_EACH_FORMAT(SHARED_DOWN) }
#undef SHARED_DOWN
}
