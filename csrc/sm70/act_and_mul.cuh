// out = x * gate(z): an MLP's activation, and attention's output gate.
#include "common/activations.cuh"
#include "sm70/act_and_mul.h"

extern "C" __global__ void act_and_mul(ActAndMulArgs args) {
  const size_t token = blockIdx.x;
  const int unit = blockIdx.y * kActAndMulThreads + threadIdx.x;
  if (unit >= args.units) return;
  const uint4 x = static_cast<const uint4*>(args.x)[token * args.x_stride + unit];
  const uint4 z = static_cast<const uint4*>(args.z)[token * args.z_stride + unit];
  static_cast<uint4*>(args.out)[token * args.units + unit] = {
      gated_pair(x.x, z.x, args.silu), gated_pair(x.y, z.y, args.silu),
      gated_pair(x.z, z.z, args.silu), gated_pair(x.w, z.w, args.silu)};
}
