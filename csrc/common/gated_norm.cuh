// rms_norm(x) * weight * gate(z) for the row that a warp holds.
//
// Every operation, approximate ones included, and the order of the sum are those of vLLM's Triton
// kernel when it takes one row a program.
#pragma once

#include "common/activations.cuh"
#include "common/half_pairs.cuh"
#include "common/reductions.cuh"
#include "common/warp.h"

// A lane has kPairs pairs of the row's values.
template <int kPairs>
__device__ __forceinline__ void gated_norm_row(const float2 (&x)[kPairs],
                                               const unsigned (&z)[kPairs],
                                               const unsigned (&weight)[kPairs], float eps,
                                               bool silu, unsigned (&out)[kPairs]) {
  constexpr int kWidth = 2 * kPairs * kWarpSize;
  float squares = fmaf(x[0].x, x[0].x, x[0].y * x[0].y);
#pragma unroll
  for (int i = 1; i < kPairs; ++i) squares = fmaf(x[i].y, x[i].y, fmaf(x[i].x, x[i].x, squares));
  const float inverse_rms = rsqrt_approx(butterfly_sum<16>(squares) * (1.0f / kWidth) + eps);

#pragma unroll
  for (int i = 0; i < kPairs; ++i) {
    const float2 weights = to_floats(weight[i]), gates = to_floats(z[i]);
    out[i] = as_word(__floats2half2_rn(x[i].x * inverse_rms * weights.x * gate(gates.x, silu),
                                       x[i].y * inverse_rms * weights.y * gate(gates.y, silu)));
  }
}
