// Residual add and RMSNorm. One SM takes longer to store a token than to read it, so several blocks
// may each add up all of it, and store a share of its warps.
#include "common/fused_add_rms_norm.cuh"
#include "sm70/fused_add_rms_norm.h"

extern "C" __global__ __launch_bounds__(kNormMaxThreads) void fused_add_rms_norm(
    FusedAddRmsNormArgs args) {
  const size_t at = size_t(blockIdx.x) * args.groups + min(int(threadIdx.x), args.groups - 1);
  const bool stores = threadIdx.x / kWarpSize % gridDim.y == blockIdx.y;
  const HalfGroup normed =
      NormedGroup(args.norm, blockIdx.x, args.groups).apply(HalfGroup::early(args.x, at), stores);
  if (stores && threadIdx.x < args.groups) static_cast<HalfGroup*>(args.out)[at] = normed;
}
