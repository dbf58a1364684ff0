// out = rms_norm(x) * weight * gate(z), one warp a row, with all three loads issued first.
#include "common/gated_norm.cuh"
#include "sm70/gated_norm.h"

template <class Pair, int kPairs>
struct alignas(sizeof(Pair) * kPairs) Run {
  Pair pairs[kPairs];
};

__device__ __forceinline__ float2 to_floats(float2 pair) { return pair; }

// `Pair` is two values of x. As in Triton's kernel, lanes take turns in runs of up to 16 bytes of
// x.
template <class Pair, int kWidth>
__device__ __forceinline__ void gated_norm(const GatedNormArgs& args) {
  constexpr int kPairs = kWidth / kWarpSize / 2;
  constexpr int kRunPairs = kPairs * sizeof(Pair) < 16 ? kPairs : 16 / sizeof(Pair);
  constexpr int kRuns = kPairs / kRunPairs;
  using Halves = Run<unsigned, kRunPairs>;
  const size_t first = size_t(blockIdx.x) * kRuns * kWarpSize + threadIdx.x;

  float2 x[kPairs];
  alignas(Halves) unsigned z[kPairs], weight[kPairs], out[kPairs];
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    const auto values = static_cast<const Run<Pair, kRunPairs>*>(args.x)[first + run * kWarpSize];
    reinterpret_cast<Halves*>(z)[run] = static_cast<const Halves*>(args.z)[first + run * kWarpSize];
    reinterpret_cast<Halves*>(weight)[run] =
        static_cast<const Halves*>(args.weight)[threadIdx.x + run * kWarpSize];
#pragma unroll
    for (int i = 0; i < kRunPairs; ++i) x[run * kRunPairs + i] = to_floats(values.pairs[i]);
  }
  gated_norm_row(x, z, weight, args.eps, args.silu, out);
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    static_cast<Halves*>(args.out)[first + run * kWarpSize] = reinterpret_cast<Halves*>(out)[run];
  }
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
