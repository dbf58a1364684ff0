// out = rms_norm(x) * weight * gate(z), one warp a row.
//
// Every operation, approximate ones included, and the order of the sum are those of vLLM's Triton
// kernel when it takes one row a program. Only the loads move: all three are issued first.
#include "common/activations.cuh"
#include "common/half_pairs.cuh"
#include "common/reductions.cuh"
#include "common/warp.h"
#include "sm70/gated_norm.h"

template <int kPairs>
struct alignas(4 * kPairs) LaneValues {
  unsigned pairs[kPairs];
};

__device__ __forceinline__ float gate(float z, bool silu) {
  const float opening = sigmoid(z);
  return silu ? opening * z : opening;
}

template <int kWidth>
__device__ __forceinline__ void gated_norm(const GatedNormArgs& args) {
  constexpr int kPairs = kWidth / kWarpSize / 2;
  using Values = LaneValues<kPairs>;
  const size_t at = size_t(blockIdx.x) * kWarpSize + threadIdx.x;
  const Values x = static_cast<const Values*>(args.x)[at];
  const Values z = static_cast<const Values*>(args.z)[at];
  const Values weight = static_cast<const Values*>(args.weight)[threadIdx.x];

  // The square of an FP16 value is exact in FP32, so fusing it into the sum changes nothing.
  float squares = 0.0f;
#pragma unroll
  for (int i = 0; i < kPairs; ++i) {
    const float2 values = to_floats(x.pairs[i]);
    squares = fmaf(values.y, values.y, fmaf(values.x, values.x, squares));
  }
  const float inverse_rms = rsqrt_approx(butterfly_sum<16>(squares) * (1.0f / kWidth) + args.eps);

  Values out;
#pragma unroll
  for (int i = 0; i < kPairs; ++i) {
    const float2 values = to_floats(x.pairs[i]), weights = to_floats(weight.pairs[i]);
    const float2 gates = to_floats(z.pairs[i]);
    out.pairs[i] =
        as_word(__floats2half2_rn(values.x * inverse_rms * weights.x * gate(gates.x, args.silu),
                                  values.y * inverse_rms * weights.y * gate(gates.y, args.silu)));
  }
  static_cast<Values*>(args.out)[at] = out;
}

extern "C" __global__ void gated_norm_64(GatedNormArgs args) { gated_norm<64>(args); }
extern "C" __global__ void gated_norm_128(GatedNormArgs args) { gated_norm<128>(args); }
extern "C" __global__ void gated_norm_256(GatedNormArgs args) { gated_norm<256>(args); }
