// Arguments of DeepSeek-V4's query RMS, shared with its binding.
#pragma once

#include "common/units.h"
#include "common/warp.h"

constexpr int kRmsThreads = 128;
constexpr int kRmsChunk = kWarpSize * kUnitValues;  // values that a warp takes at once
constexpr int kRmsMaxWidth = kWarpSize * kRmsChunk;
constexpr int kHeadWidth = 512, kRopeWidth = 64;

struct RmsArgs {
  const void* x;
  const void* gradient;  // backward only
  void* out;
  long long rows;
  int width;
  int lane_bits;  // log2 of the lanes that share a row
  float eps;
};

struct RmsRopeArgs {
  const void* x;
  void* out;
  long long x_token_stride, out_token_stride;  // in values
  const float* rotations;                      // [positions, 32, (cos, sin)]
  const void* positions;
  unsigned tokens, heads, table_rows;
  bool has_64_bit_positions;
  float eps;
};
