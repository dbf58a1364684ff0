// out = rms_norm(x) * weight * gate(z), one warp a row, with all three loads issued first.
#include "common/gated_norm.cuh"
#include "sm70/gated_norm.h"

__device__ __forceinline__ float2 to_floats(float2 pair) { return pair; }

// A lane's neighbouring values of a row.
template <class Pair, int kPairs>
struct alignas(sizeof(Pair) * kPairs < 16 ? sizeof(Pair) * kPairs : 16) LanePairs {
  Pair pairs[kPairs];
};

// `Pair` is two values of x.
template <class Pair, int kWidth>
__device__ __forceinline__ void gated_norm(const GatedNormArgs& args) {
  constexpr int kPairs = kWidth / kWarpSize / 2;
  using Halves = LanePairs<unsigned, kPairs>;
  const size_t at = size_t(blockIdx.x) * kWarpSize + threadIdx.x;
  const auto stored = static_cast<const LanePairs<Pair, kPairs>*>(args.x)[at];
  const Halves z = static_cast<const Halves*>(args.z)[at];
  const Halves weight = static_cast<const Halves*>(args.weight)[threadIdx.x];
  float2 x[kPairs];
#pragma unroll
  for (int i = 0; i < kPairs; ++i) x[i] = to_floats(stored.pairs[i]);
  Halves out;
  gated_norm_row(x, z.pairs, weight.pairs, args.eps, args.silu, out.pairs);
  static_cast<Halves*>(args.out)[at] = out;
}

#define KERNELS(width)                                                        \
  extern "C" __global__ void gated_norm_float16_##width(GatedNormArgs args) { \
    gated_norm<unsigned, width>(args);                                        \
  }                                                                           \
  extern "C" __global__ void gated_norm_float32_##width(GatedNormArgs args) { \
    gated_norm<float2, width>(args);                                          \
  }

KERNELS(64)
KERNELS(128)
KERNELS(256)
