// Arguments of the fused GDN input projection, shared with its binding.
#pragma once

#include "sm70/linear.h"

constexpr int kProjectionMaxTokens = 64;

// A projection whose rows below `split` go to one output and whose other rows go to another.
struct SplitProjection {
  PackedWeight weight;
  void* below;
  void* above;
  int split;
  int below_stride, above_stride;  // between tokens
};

struct GdnProjectionArgs {
  SplitProjection qkvz;
  SplitProjection ba;
  RowGroupShare qkvz_share;
  int ba_blocks;
  int ba_split_k;  // for a batch
  int tokens;
  const void* x;
  FusedAddRmsNorm norm;  // for the kernels that norm x first
  void* cleared;         // shaped like z, or null
};
