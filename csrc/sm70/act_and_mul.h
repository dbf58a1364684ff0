// Arguments of act_and_mul, shared with its binding.
#pragma once

constexpr int kActAndMulThreads = 256;

struct ActAndMulArgs {
  const void* x;
  const void* z;
  void* out;
  long long x_stride, z_stride;  // in units, between tokens
  int units;                     // of a token
  bool silu;                     // the gate is z * sigmoid(z), else sigmoid(z)
};
