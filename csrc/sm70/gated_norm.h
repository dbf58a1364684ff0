// Arguments of the one-pass gated RMSNorm, shared with its binding.
#pragma once

struct GatedNormArgs {
  const void* x;  // FP32 or FP16; the others are FP16
  const void* z;
  const void* weight;
  void* out;
  float eps;
  bool silu;  // the gate is z * sigmoid(z), else sigmoid(z)
};
