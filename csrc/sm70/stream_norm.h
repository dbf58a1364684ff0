// Arguments of the residual add and RMSNorm, shared with its binding.
#pragma once

#include "common/stream_norm.h"

struct StreamNormArgs {
  const void* x;
  StreamNorm norm;
  void* out;
  int groups;  // of 16 values, in a token
};
