// The packed weight as kernels receive it. docs/design/linear.md describes the layout.
#pragma once

constexpr int kGroupSize = 16;    // values along K that a thread takes at once
constexpr int kRowGroupSize = 4;  // output rows that a thread takes at once
constexpr int kBlockShift = 3;    // 2^3 groups share a scale of block FP8

struct PackedWeight {
  const void* codes;
  const void* group_scales;  // NVFP4 and block FP8 only
  const float* row_scales;
  int rows;         // N; codes and group scales are padded to whole row groups
  int groups;       // K / kGroupSize
  int scale_shift;  // kBlockShift, or 0 where a rank's share cuts a block
};

// Experts of one shape, one behind the other.
struct StackedWeight {
  PackedWeight first;
  long long code_bytes, scale_bytes;  // of one
  int experts;
};
