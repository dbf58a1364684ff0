// out = rms_norm(x) * weight * gate(z), one warp a row, with all three loads issued first.
#include "common/gated_norm.cuh"
#include "sm70/gated_norm.h"

template <int kWidth>
__device__ __forceinline__ void gated_norm(const GatedNormArgs& args) {
  using Values = LaneValues<kWidth>;
  const size_t at = size_t(blockIdx.x) * kWarpSize + threadIdx.x;
  const Values x = static_cast<const Values*>(args.x)[at];
  const Values z = static_cast<const Values*>(args.z)[at];
  const Values weight = static_cast<const Values*>(args.weight)[threadIdx.x];
  static_cast<Values*>(args.out)[at] = gated_norm_row<kWidth>(x, z, weight, args.eps, args.silu);
}

extern "C" __global__ void gated_norm_64(GatedNormArgs args) { gated_norm<64>(args); }
extern "C" __global__ void gated_norm_128(GatedNormArgs args) { gated_norm<128>(args); }
extern "C" __global__ void gated_norm_256(GatedNormArgs args) { gated_norm<256>(args); }
