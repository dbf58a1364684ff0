// Down projection and SiLU, a block for each row and token, and the gather of the ranks' rows.
#pragma once

#include "common/activations.cuh"
#include "common/peer_links.cuh"
#include "common/reductions.cuh"
#include "common/units.cuh"
#include "sm70/hc.h"

// The same unit of each stream: what one thread has of a row of x or of the weight.
struct StreamUnits {
  uint4 at[kHcStreams];
};

// Rows are numbered through the low-rank ones and on through the injection's.
__device__ __forceinline__ const uint4* down_row(const HcDownArgs& args, int row) {
  const bool is_injection = row >= args.lowrank_rows;
  return static_cast<const uint4*>(is_injection ? args.injection_weight : args.lowrank_weight) +
         (row - (is_injection ? args.lowrank_rows : 0)) * kHcStreams * args.stream_units;
}

// One whole warp calls this.
template <class Type>
__device__ __forceinline__ void finish_row(const HcDownArgs& args, int token, int row,
                                           const float* partials) {
  const float sum = sum_of_warps(partials);
  if (threadIdx.x % kWarpSize) return;
  if (row >= args.lowrank_rows) {
    static_cast<Bits16*>(args.injection)[token * args.injection_rows + row - args.lowrank_rows] =
        to_bits<Type>(sum);
  } else {
    const float scaled = rounded<Type>(sum) * (1.0f / kHcStreams);
    static_cast<Bits16*>(args.lowrank)[token * args.lowrank_rows + row] =
        to_bits<Type>(scaled * sigmoid(scaled));
  }
}

// The blocks of a row's tokens are neighbours in the grid, so all but one find the row in L2.
template <class Type>
__device__ __forceinline__ void hc_down(const HcDownArgs& args) {
  __shared__ float partials[kHcMaxThreads / kWarpSize];
  const int token = blockIdx.x, row = blockIdx.y;
  const bool live = threadIdx.x < args.stream_units;
  const int unit = live ? threadIdx.x : 0;

  StreamUnits weights, x;
#pragma unroll
  for (int stream = 0; stream < kHcStreams; ++stream) {
    weights.at[stream] = load_streaming(down_row(args, row) + stream * args.stream_units + unit);
    x.at[stream] = load_unit(args.normed, (token * kHcStreams + stream) * args.stream_units + unit);
  }
  float sum = 0.0f;
#pragma unroll
  for (int stream = 0; stream < kHcStreams; ++stream)
    sum = add_dot<Type>(sum, weights.at[stream], x.at[stream]);
  leave_warp_sum(partials, live ? sum : 0.0f);
  __syncthreads();
  if (threadIdx.x < kWarpSize) finish_row<Type>(args, token, row, partials);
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
