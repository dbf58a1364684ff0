// A packed weight to row-major FP16, for cuBLAS. Two threads share a row group, so that a warp's
// stores leave no gaps.
#pragma once

#include "common/row_groups.cuh"
#include "sm70/linear.h"

template <class RowGroup>
__device__ __forceinline__ void dequantize(const DequantizeArgs& args) {
  const PackedWeight& weight = args.weight;
  const unsigned index = blockIdx.x * kDequantizeThreads + threadIdx.x, units = 2 * weight.groups;
  const int row_group_index = index / units, unit = index % units,
            first_row = row_group_index * kRowGroupSize;
  if (first_row >= weight.rows) return;
  RowGroup row_group;
  row_group.load(weight, row_group_index, unit / 2);
  float scales[kRowGroupSize];
#pragma unroll
  for (int row = 0; row < kRowGroupSize; ++row) {
    scales[row] = __ldg(weight.row_scales + min(first_row + row, weight.rows - 1));
  }

#pragma unroll
  for (int row = 0; row < kRowGroupSize; ++row) {
    float scale = scales[row] * RowGroup::kScaledUndo;
    if constexpr (RowGroup::kScaling != Scaling::kOperands) scale *= row_group.group_scale(row);
    const auto pair = [&](int i) {
      const unsigned low = row_group.scaled_pair(row, i), high = row_group.scaled_pair(row, i + 4);
      const float2 values = to_floats(unit % 2 ? high : low);
      return as_word(__floats2half2_rn(values.x * scale, values.y * scale));
    };
    const uint4 values = {pair(0), pair(1), pair(2), pair(3)};
    if (first_row + row < weight.rows) {
      static_cast<uint4*>(args.out)[size_t(first_row + row) * units + unit] = values;
    }
  }
}
