// Arguments and launch limits of the linear kernels, shared with their binding.
#pragma once

#include "common/packed_weight.h"
#include "common/warp.h"

constexpr int kGemvMaxThreads = 320;
constexpr int kGemvMaxQuads = 8;  // per block, so that one warp can write all its rows

constexpr int kMmaWarps = 8;
constexpr int kMmaRows = 8 * kQuadRows;  // outputs per block
constexpr int kMmaTokens = 8;            // tokens per tile

constexpr int kDequantizeThreads = 256;

// Consecutive quads for each block: `base` of them, and one more for the first `extra` blocks.
struct QuadShare {
  int base;
  int extra;
};

struct GemvArgs {
  PackedWeight weight;
  QuadShare share;
  const void* x;
  void* out;
};

struct MmaArgs {
  PackedWeight weight;
  const void* x;
  void* out;
  int tokens;
};

struct DequantizeArgs {
  PackedWeight weight;
  void* out;
};
