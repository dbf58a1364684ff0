// Arguments of the residual add and RMSNorm, shared with its binding.
#pragma once

#include "common/fused_add_rms_norm.h"

struct FusedAddRmsNormArgs {
  const void* x;
  FusedAddRmsNorm norm;
  void* out;
  int groups;  // of 16 values, in a token
};
