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
      const HalfGroup halves = inner[group];
      float2 x[HalfGroup::kPairs];
#pragma unroll
      for (int i = 0; i < HalfGroup::kPairs; ++i) x[i] = to_floats(halves.pair(i));
#pragma unroll
      for (int i = 0; i < kRowGroupSize; ++i) sums[i] += row_dot(row_group, i, x);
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
  switch (args.format) {
    case Format::kFp16:
      return shared_down<Fp16RowGroup>(args, token, inner);
    case Format::kFp8:
      return shared_down<Fp8RowGroup>(args, token, inner);
    case Format::kFp8Block:
      return shared_down<Fp8BlockRowGroup>(args, token, inner);
    case Format::kNvfp4:
      return shared_down<Nvfp4RowGroup>(args, token, inner);
  }
}
