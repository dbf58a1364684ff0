// The packed weight as kernels receive it. docs/design/linear.md describes the layout.
#pragma once

constexpr int kGroupSize = 16;    // values along K that a thread takes at once
constexpr int kRowGroupSize = 4;  // output rows that a thread takes at once

struct PackedWeight {
  const void* codes;
  const void* group_scales;  // if the format has them
  const void* zeros;         // of integers; without them, any readable word
  const float* row_scales;
  int rows;            // N; all but the row scales are padded to whole row groups
  int groups;          // K / kGroupSize
  int scale_shift;     // 2^scale_shift groups share a scale
  int scale_groups;    // scales along K
  unsigned symmetric;  // all ones where every zero point is the middle code, or else 0
};

// Experts of one shape, one behind the other.
struct StackedWeight {
  PackedWeight first;
  long long code_bytes, scale_bytes, zero_bytes;  // of one
  int experts;
};
