// Down projection and SiLU, a block for each row and token, and the gather of the ranks' rows.
#pragma once

#include "common/activations.cuh"
#include "common/peer_links.cuh"
#include "common/reductions.cuh"
#include "common/units.cuh"
#include "sm70/hc.h"

// A thread has the same unit of each stream. The blocks of a row's tokens are neighbours in the
// grid, so all but one find the row in L2.
template <class Type>
__device__ __forceinline__ void hc_down(const HcDownArgs& args) {
  __shared__ float partials[kHcMaxThreads / kWarpSize];
  const int thread = threadIdx.x, token = blockIdx.x;
  const bool is_injection = blockIdx.y >= args.lowrank_rows, live = thread < args.stream_units;
  const int row = blockIdx.y - (is_injection ? args.lowrank_rows : 0), unit = live ? thread : 0;
  const uint4* const rows =
      static_cast<const uint4*>(is_injection ? args.injection_weight : args.lowrank_weight);

  uint4 weights[kHcStreams], x[kHcStreams];
#pragma unroll
  for (int stream = 0; stream < kHcStreams; ++stream) {
    weights[stream] = load_streaming(rows + (row * kHcStreams + stream) * args.stream_units + unit);
  }
#pragma unroll
  for (int stream = 0; stream < kHcStreams; ++stream) {
    x[stream] = load_unit(args.normed, (token * kHcStreams + stream) * args.stream_units + unit);
  }

  float sum = 0.0f;
#pragma unroll
  for (int stream = 0; stream < kHcStreams; ++stream) {
    sum = add_dot<Type>(sum, weights[stream], x[stream]);
  }
  leave_warp_sum(partials, live ? sum : 0.0f);
  __syncthreads();
  if (thread >= kWarpSize) return;
  sum = sum_of_warps(partials);
  if (thread > 0) return;

  if (is_injection) {
    static_cast<Bits16*>(args.injection)[token * args.injection_rows + row] = to_bits<Type>(sum);
  } else {
    const float scaled = rounded<Type>(sum) * (1.0f / kHcStreams);
    static_cast<Bits16*>(args.lowrank)[token * args.lowrank_rows + row] =
        to_bits<Type>(scaled * sigmoid(scaled));
  }
}

// A block for each token, a thread for each unit and peer. A share's one or two injection logits
// travel in a last unit of their own, padded with zeros that are never stored.
__device__ __forceinline__ void gather_down(const HcGatherArgs& args) {
  const int token = blockIdx.x, ranks = args.links.ranks;
  const int unit = threadIdx.x / ranks, peer = threadIdx.x % ranks;
  const Link link(args.links, token * (args.share_units + 1) + unit, peer);
  const bool is_injection = unit == args.share_units, has_two = args.share_injections == 2;

  uint4 mine = {};
  if (is_injection) {
    const Bits16* logits =
        static_cast<const Bits16*>(args.injection_share) + token * args.share_injections;
    mine.x = logits[0];
    if (has_two) mine.y = logits[1];
  } else {
    mine = load_unit(args.lowrank_share, token * args.share_units + unit);
  }
  const uint4 theirs = link.swap(mine);
  if (is_injection) {
    Bits16* logits =
        static_cast<Bits16*>(args.injection) + token * kHcStreams + peer * args.share_injections;
    logits[0] = theirs.x;
    if (has_two) logits[1] = theirs.y;
  } else {
    store_unit(args.lowrank, (token * ranks + peer) * args.share_units + unit, theirs);
  }
}
