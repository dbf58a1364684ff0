// Arguments of the one-pass gated RMSNorm, shared with its binding.
#pragma once

struct GatedNormArgs {
  const void* x;
  const void* z;
  const void* weight;
  void* out;
  float eps;
  bool silu;  // the gate is z * sigmoid(z), else sigmoid(z)
};
