#pragma once

#include "common/half_pairs.cuh"
#include "common/ptx.cuh"

constexpr float kLog2E = 1.44269504f;

// Instruction for instruction what Triton's tl.sigmoid becomes.
__device__ __forceinline__ float sigmoid(float value) {
  return divide_full(1.0f, exp2_approx((0.0f - value) * kLog2E) + 1.0f);
}

// z * sigmoid(z), or else sigmoid(z).
__device__ __forceinline__ float gate(float z, bool silu) {
  const float opening = sigmoid(z);
  return silu ? opening * z : opening;
}

// From rounded values, so that a fusion has the bits of the separate kernel.
__device__ __forceinline__ __half gated_value(__half x, __half z, bool silu) {
  return __float2half(__half2float(x) * gate(__half2float(z), silu));
}

__device__ __forceinline__ unsigned gated_pair(unsigned x, unsigned z, bool silu) {
  return as_word(__half2(gated_value(as_half2(x).x, as_half2(z).x, silu),
                         gated_value(as_half2(x).y, as_half2(z).y, silu)));
}
