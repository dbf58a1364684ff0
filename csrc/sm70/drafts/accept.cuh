// A warp keeps a sequence's sampled tokens, up to the first that its draft does not equal.
#pragma once

#include "common/ptx.cuh"
#include "common/warp.h"
#include "sm70/drafts.h"

__device__ __forceinline__ void accept(const AcceptDraftsArgs& args) {
  const int first = max(__ldg(args.starts + blockIdx.x), 0), lane = threadIdx.x;
  const int rows = min(min(__ldg(args.starts + blockIdx.x + 1), args.rows) - first, args.width);
  int count = max(rows, 0);
#pragma unroll 1
  for (int start = 0; start < args.width; start += kWarpSize) {
    const int at = start + lane;
    const long long token = at < rows ? __ldg(args.tokens + first + at) : -1;
    const bool differs = at + 1 < rows && token != __ldg(args.inputs + first + at + 1);
    if (const unsigned lanes = __ballot_sync(kAllLanes, differs)) {
      count = min(count, start + __ffs(lanes));
    }
    if (at < args.width) {
      args.accepted[size_t(blockIdx.x) * args.width + at] = at < count ? token : -1;
    }
  }
  if (lane == 0) args.counts[blockIdx.x] = count;
}
