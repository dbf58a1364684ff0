// What the decoders of all formats have in common. Each is a type that loads a row group, 4 rows x
// 16 values along K, and states:
//
//   kCodeBits                        as in the table of formats
//   kScaling                         where the tensor-core kernels apply its group scales
//   kGemvBlocks, kNormedGemvBlocks   how many one-token blocks an SM holds, which caps the
//   registers kUndo, kScaledUndo               the power of two that one token's, and a batch's,
//   sums lack
#pragma once

#include "common/packed_weight.h"

enum class Scaling {
  kOperands,        // in scaled_pair, exactly, or there are none
  kSumsByRowGroup,  // on FP32 sums, one scale for the four rows
  kSumsByRow,
};

// 32 bits suffice, by the binding's size limit, and save the registers that 64 would spill.
__device__ __forceinline__ unsigned unit_index(const PackedWeight& weight, unsigned line,
                                               int group) {
  return line * weight.groups + group;
}

__device__ __forceinline__ unsigned scale_index(const PackedWeight& weight, unsigned row_group,
                                                unsigned group) {
  return row_group * weight.scale_groups + (group >> weight.scale_shift);
}

template <class RowGroup>
__device__ __forceinline__ void load_if(bool is_wanted, RowGroup& into, const PackedWeight& weight,
                                        int row_group, int group) {
  if constexpr (RowGroup::kScaling == Scaling::kSumsByRow) {
    into.load(weight, row_group, group, is_wanted);
  } else if (is_wanted) {
    into.load(weight, row_group, group);
  }
}
