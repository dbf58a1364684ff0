// Residual add and RMSNorm, one block a token.
#include "common/stream_norm.cuh"
#include "sm70/stream_norm.h"

extern "C" __global__ __launch_bounds__(kNormMaxThreads) void stream_norm(StreamNormArgs args) {
  const size_t at = size_t(blockIdx.x) * args.groups + min(int(threadIdx.x), args.groups - 1);
  const HalfGroup normed =
      NormedGroup(args.norm, blockIdx.x, args.groups).apply(HalfGroup::early(args.x, at), true);
  if (threadIdx.x < args.groups) static_cast<HalfGroup*>(args.out)[at] = normed;
}
