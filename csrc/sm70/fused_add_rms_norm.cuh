// Residual add and RMSNorm, one block a token.
#include "common/fused_add_rms_norm.cuh"
#include "sm70/fused_add_rms_norm.h"

extern "C" __global__ __launch_bounds__(kNormMaxThreads) void fused_add_rms_norm(
    FusedAddRmsNormArgs args) {
  const size_t at = size_t(blockIdx.x) * args.groups + min(int(threadIdx.x), args.groups - 1);
  const HalfGroup normed =
      NormedGroup(args.norm, blockIdx.x, args.groups).apply(HalfGroup::early(args.x, at), true);
  if (threadIdx.x < args.groups) static_cast<HalfGroup*>(args.out)[at] = normed;
}
