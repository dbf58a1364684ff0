// Arguments of the gated product, shared with its binding.
#pragma once

constexpr int kGatedProductThreads = 256;

struct GatedProductArgs {
  const void* x;
  const void* z;
  void* out;
  long long x_stride, z_stride;  // in units, between tokens
  int units;                     // of a token
  bool silu;                     // the gate is z * sigmoid(z), else sigmoid(z)
};
