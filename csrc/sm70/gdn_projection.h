// Arguments of the fused GDN input projection, shared with its binding.
#pragma once

#include "sm70/linear.h"

// A projection whose rows below `split` go to one output and whose other rows go to another.
struct SplitProjection {
  PackedWeight weight;
  void* below;
  void* above;
  int split;
};

struct GdnProjectionArgs {
  SplitProjection qkvz;
  SplitProjection ba;
  QuadShare qkvz_share;
  int ba_blocks;
  const void* x;
  void* cleared;  // as wide as z
};
