// The launch shape of the tensor-core kernels.
#pragma once

#include "bindings/support/device.h"
#include "bindings/support/weight.h"

struct MmaLaunch {
  int tokens;     // that a warp takes
  int split_k;    // a warp for each split of K
  int row_tiles;  // of a block

  // For the linear's own kernel. With `is_invariant`, the splits follow from K alone.
  static MmaLaunch of_linear(const Device& device, const Weight& weight, int tokens,
                             bool is_invariant);
  // For experts, which have blocks enough. A short K gives its warps more rows instead.
  static MmaLaunch of_experts(const PackedWeight& weight, int tokens, int warps);

  std::string suffix() const { return "_mma" + std::to_string(tokens); }
  int64_t row_blocks(int rows) const { return ceil_div(rows, row_tiles * kTileRows); }
  size_t shared_bytes() const { return sizeof(TileRow) * tokens * split_k * row_tiles; }
  Block block() const { return {kWarpSize, split_k, row_tiles, shared_bytes()}; }
};
