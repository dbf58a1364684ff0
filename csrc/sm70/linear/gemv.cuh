// One token times a packed weight, on the FP32 cores.
//
// A thread keeps one group of x in registers while the block's row groups stream past it. A row's
// order of summation depends on the block's width alone, and that on K alone, so neither the grid
// nor the kernel that this is inlined into can change a bit.
#pragma once

#include "common/activations.cuh"
#include "common/fused_add_rms_norm.cuh"
#include "common/reductions.cuh"
#include "common/row_groups.cuh"
#include "sm70/linear.h"

template <bool kLong>
struct StoredInput {
  static constexpr bool kIsNormed = false, kTakesPasses = kLong;
  const void* x;
  const FusedAddRmsNorm& unused;

  __device__ __forceinline__ HalfGroup load(int group, int) const {
    return HalfGroup::load(x, group);
  }
};

// Apart, since the loop over passes costs a K that fits one pass 2 to 4% of its time.
using PlainInput = StoredInput<false>;
using LongInput = StoredInput<true>;

// Every block norms x for itself while its first weights are on their way. K must fit one pass.
struct NormedInput {
  static constexpr bool kIsNormed = true, kTakesPasses = false;
  const void* x;
  const FusedAddRmsNorm& norm;

  __device__ __forceinline__ HalfGroup load(int group, int groups) const {
    return NormedGroup(norm, 0, groups).apply(HalfGroup::early(x, group), blockIdx.x == 0);
  }
};

// A block's row groups of outputs.
struct RowGroupRange {
  int first, stride, count;
};

__device__ __forceinline__ RowGroupRange range_of(const RowGroupShare& share, int block) {
  return {block, share.blocks, block < share.extra ? share.base + 1 : share.base};
}

// Calls store(output, value) for each real output of the range. An output takes one row, or with
// kParts == 2 a gate's row and an up row.
template <class RowGroup, int kParts = 1, int kMaxSteps = kGemvMaxRowGroups, class Input,
          class Store>
__device__ __forceinline__ void gemv(const PackedWeight& weight, const Input& input,
                                     const RowGroupRange& range, Store store) {
  constexpr int kMaxWarps = kGemvMaxThreads / kWarpSize;
  // For wider row groups, more resident warps hide latency better than a second buffer does.
  constexpr bool kLoadsAhead = RowGroup::kCodeBits < 8;
  __shared__ float partials[kMaxSteps][kGemvMaxThreads];
  __shared__ float row_scales[kMaxSteps * kRowGroupSize];
  const int first = range.first, count = range.count;
  const unsigned thread = threadIdx.x, lane = thread % kWarpSize, steps = count * kParts;
  const int outputs = unsigned(weight.rows) / kParts,
            part_row_groups = unsigned(outputs) / kRowGroupSize;
  const auto row_group_of = [&](unsigned step) {
    return first + step / kParts * range.stride + step % kParts * part_row_groups;
  };
  float row_scale = 0.0f;
  __builtin_assume(weight.groups > 0 && steps > 0);

  int pass_start = 0;
#pragma unroll 1
  do {
    // Threads past the end of K reread the last group and multiply it by zero.
    const bool live = pass_start + thread < weight.groups;
    const int group = min(pass_start + thread, weight.groups - 1);
    constexpr bool kFitsBesideNorm = RowGroup::kCodeBits < 16 || !Input::kIsNormed;
    RowGroup row_group;
    if (kFitsBesideNorm) row_group.load(weight, first, group);
    // With the first weights: before the loop or after it, this would be a trip to DRAM of its own.
    if (pass_start + thread < steps * kRowGroupSize) {
      const int row = row_group_of(thread / kRowGroupSize) * kRowGroupSize + thread % kRowGroupSize;
      row_scale = stream_early(weight.row_scales + min(row, weight.rows - 1));
    }
    const HalfGroup x_group = input.load(group, weight.groups);
    if (!kFitsBesideNorm) row_group.load(weight, first, group);
    const Dot<RowGroup> dot(x_group, live);

#pragma unroll 1
    for (unsigned step = 0; step < steps; ++step) {
      RowGroup next;
      if (kLoadsAhead) load_if(step + 1 < steps, next, weight, row_group_of(step + 1), group);

      const float dots[] = {dot(row_group, 0), dot(row_group, 1), dot(row_group, 2),
                            dot(row_group, 3)};
      if (kLoadsAhead) {
        row_group = next;
      } else if (step + 1 < steps) {
        row_group.load(weight, row_group_of(step + 1), group);
      }
      const float earlier = pass_start ? partials[step][thread] : 0.0f;
      partials[step][thread] = earlier + scatter_sums<8>(dots, lane);
    }
    pass_start += blockDim.x;
  } while (Input::kTakesPasses && pass_start < weight.groups);
  if (thread < steps * kRowGroupSize) row_scales[thread] = row_scale * RowGroup::kUndo;
  __syncthreads();

  // A warp finishes a row group of outputs, eight lanes to each.
#pragma unroll 1
  for (unsigned own = thread / kWarpSize; own < count; own += blockDim.x / kWarpSize) {
    const auto finish = [&](int step) {
      float sum = partials[step][lane];
#pragma unroll
      for (int warp = 1; warp < kMaxWarps; ++warp) {
        if (warp * kWarpSize < blockDim.x) sum += partials[step][warp * kWarpSize + lane];
      }
      return __float2half(butterfly_sum<4>(sum) * row_scales[step * kRowGroupSize + lane / 8]);
    };
    __half value = finish(own * kParts);
    if constexpr (kParts == 2) value = gated_value(finish(own * kParts + 1), value, true);
    const int output = (first + own * range.stride) * kRowGroupSize + lane / 8;
    if (lane % 8 == 0 && output < outputs) store(output, value);
  }
}

// With no loop around it, a row group needs fewer registers and instructions.
template <class RowGroup, class Input, class Store>
__device__ __forceinline__ void gemv_one_row_group(const PackedWeight& weight, const Input& input,
                                                   int row_group, Store store) {
  gemv<RowGroup, 1, 1>(weight, input, {row_group, 0, 1}, store);
}
