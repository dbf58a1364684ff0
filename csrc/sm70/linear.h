// Arguments and launch limits of the linear kernels, shared with their binding.
#pragma once

#include "common/fused_add_rms_norm.h"
#include "common/packed_weight.h"
#include "common/tensor_core.h"
#include "common/warp.h"

constexpr int kGemvMaxThreads = 320;
constexpr int kGemvMaxRowGroups = 8;  // per block, so that one warp can load all its row scales

// Above this, dequantising for cuBLAS is faster on a V100, by the count in docs/design/linear.md.
constexpr int kMmaMaxTokens = 192;

constexpr int kDequantizeThreads = 256;

// The blocks take row groups of outputs in turns: `base` each, and the first `extra` blocks one
// more.
struct RowGroupShare {
  int blocks;
  int base;
  int extra;
};

struct GemvArgs {
  PackedWeight weight;
  RowGroupShare share;
  const void* x;
  FusedAddRmsNorm norm;  // for the kernels that norm x first
  void* out;
};

struct MmaArgs {
  PackedWeight weight;
  const void* x;
  void* out;
  int tokens;
  bool swiglu;  // out = silu(first half of the rows) * second half
};

struct DequantizeArgs {
  PackedWeight weight;
  void* out;
};
