#pragma once

#include "common/ptx.cuh"

constexpr float kLog2E = 1.44269504f;

// Instruction for instruction what Triton's tl.sigmoid becomes.
__device__ __forceinline__ float sigmoid(float value) {
  return divide_full(1.0f, exp2_approx((0.0f - value) * kLog2E) + 1.0f);
}
