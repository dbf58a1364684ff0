// Goes on behind a sequence's known drafts, with what followed their longest match in its text.
//
// The text and the drafts together are the end that is matched. Of equal matches the latest wins.
#pragma once

#include "common/ptx.cuh"
#include "common/warp.h"
#include "sm70/drafts.h"

__device__ __forceinline__ unsigned warp_maximum(unsigned value) {
#pragma unroll
  for (int mask = kWarpSize / 2; mask > 0; mask /= 2) {
    value = max(value, __shfl_xor_sync(kAllLanes, value, mask));
  }
  return value;
}

__device__ __forceinline__ void look_up(const LookupArgs& args) {
  constexpr int kInFlight = 8;
  __shared__ int ending[kLookupLongestMatch];  // backwards
  __shared__ unsigned partials[kLookupThreads / kWarpSize];
  const long long request = __ldg(args.requests + blockIdx.x);
  if (request < 0 || request >= args.request_count) return;
  const int* const text = args.texts + request * args.text_stride;
  long long* const drafts = args.drafts + blockIdx.x * args.draft_stride;
  const int length = min(max(__ldg(args.lengths + request), 0), args.text_size);
  const int thread = threadIdx.x, end = length + args.known;
  const auto token = [&](int at) { return at < length ? __ldg(text + at) : drafts[at - length]; };
  if (thread < kLookupLongestMatch) ending[thread] = thread < end ? token(end - 1 - thread) : -1;
  __syncthreads();

  // A match's length, times kLookupMaxText, and its last token's place. Two tokens are the least.
  unsigned best = 0;
  const int last = ending[0], before_last = ending[1];
#pragma unroll 1
  for (int latest = length - 1 - thread;
       latest >= 1 && best < unsigned(kLookupLongestMatch) * kLookupMaxText;
       latest -= kInFlight * kLookupThreads) {
    unsigned found = 0;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int at = max(latest - i * kLookupThreads, 1);
      found |= unsigned((__ldg(text + at) == last) & (__ldg(text + at - 1) == before_last)) << i;
    }
    for (; found; found &= found - 1) {
      const int at = max(latest - (__ffs(found) - 1) * kLookupThreads, 1);
      int matched = 2;
      while (matched < min(kLookupLongestMatch, at + 1) &&
             __ldg(text + at - matched) == ending[matched]) {
        ++matched;
      }
      best = max(best, unsigned(matched) * kLookupMaxText + at);
    }
  }
  best = warp_maximum(best);
  if (thread % kWarpSize == 0) partials[thread / kWarpSize] = best;
  __syncthreads();
  best = warp_maximum(partials[thread % kWarpSize]);

  // What runs past the end begins anew, as a loop does. With no match, the last draft repeats.
  const int next = best ? best % kLookupMaxText + 1 : end - 1;
  for (int added = thread; args.known + added < args.width; added += kLookupThreads) {
    drafts[args.known + added] = token(next + added % (end - next));
  }
}
