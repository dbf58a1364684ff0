// rms_norm(x) * weight * gate(z) for the row that a warp holds.
//
// Every operation, approximate ones included, and the order of the sum are those of vLLM's Triton
// kernel when it takes one row a program.
#pragma once

#include "common/activations.cuh"
#include "common/half_pairs.cuh"
#include "common/reductions.cuh"
#include "common/warp.h"

template <int kWidth>
struct alignas(2 * kWidth / kWarpSize) LaneValues {
  static constexpr int kPairs = kWidth / kWarpSize / 2;
  unsigned pairs[kPairs];
};

template <int kWidth, class Values = LaneValues<kWidth>>
__device__ __forceinline__ Values gated_norm_row(const Values& x, const Values& z,
                                                 const Values& weight, float eps, bool silu) {
  // The square of an FP16 value is exact in FP32, so fusing it into the sum changes nothing.
  float squares = 0.0f;
#pragma unroll
  for (int i = 0; i < Values::kPairs; ++i) {
    const float2 values = to_floats(x.pairs[i]);
    squares = fmaf(values.y, values.y, fmaf(values.x, values.x, squares));
  }
  const float inverse_rms = rsqrt_approx(butterfly_sum<16>(squares) * (1.0f / kWidth) + eps);

  Values out;
#pragma unroll
  for (int i = 0; i < Values::kPairs; ++i) {
    const float2 values = to_floats(x.pairs[i]), weights = to_floats(weight.pairs[i]);
    const float2 gates = to_floats(z.pairs[i]);
    out.pairs[i] =
        as_word(__floats2half2_rn(values.x * inverse_rms * weights.x * gate(gates.x, silu),
                                  values.y * inverse_rms * weights.y * gate(gates.y, silu)));
  }
  return out;
}
