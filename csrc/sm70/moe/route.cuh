// A warp picks one token's experts. Of equal logits, the lower expert wins.
#pragma once

#include "common/activations.cuh"
#include "common/reductions.cuh"
#include "common/units.cuh"
#include "sm70/moe.h"

// A number that orders as the logit does, and holds the expert too. Never zero.
__device__ __forceinline__ unsigned rank_of(unsigned logit, unsigned expert) {
  return (logit & 0x8000 ? ~logit : logit | 0x8000) << 16 | (0xffff - expert);
}

__device__ __forceinline__ float logit_of(unsigned rank) {
  return from_bits<Fp16>(rank >> 31 ? rank >> 16 & 0x7fff : ~rank >> 16);
}

__device__ __forceinline__ void route(const RouteArgs& args) {
  constexpr int kPerLane = kMaxExperts / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  const int token = blockIdx.x * kRouteWarps + threadIdx.x / kWarpSize;
  if (token >= args.tokens) return;
  const Bits16* logits =
      static_cast<const Bits16*>(args.logits) + size_t(token) * (args.experts + 1);
  const float gate_logit = from_bits<Fp16>(__ldg(logits + args.experts));
  unsigned ranks[kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const int expert = i * kWarpSize + lane;
    ranks[i] = expert < args.experts ? rank_of(__ldg(logits + expert), expert) : 0;
  }

  unsigned own = 0, ceiling = ~0u;
#pragma unroll 1
  for (int choice = 0; choice < args.choices; ++choice) {
    unsigned best = 0;
#pragma unroll
    for (const unsigned rank : ranks) best = max(best, rank <= ceiling ? rank : 0);
#pragma unroll
    for (int mask = kWarpSize / 2; mask > 0; mask /= 2) {
      best = max(best, __shfl_xor_sync(kAllLanes, best, mask));
    }
    if (lane == choice) own = best;
    ceiling = best - 1;
  }

  const float largest = logit_of(__shfl_sync(kAllLanes, own, 0));
  const auto mass = [&](unsigned rank) {
    return rank ? exp2_flushing((logit_of(rank) - largest) * kLog2E) : 0.0f;
  };
  float total = mass(own);
  if (!args.renormalize) {
    total = 0.0f;
#pragma unroll
    for (const unsigned rank : ranks) total += mass(rank);
  }
  total = butterfly_sum<kWarpSize / 2>(total);
  if (lane < args.choices) {
    args.chosen[token * args.choices + lane] = 0xffff - (own & 0xffff);
    args.weights[token * args.choices + lane] = divide_full(mass(own), total);
  }
  if (lane == 0) static_cast<Bits16*>(args.openings)[token] = to_bits<Fp16>(sigmoid(gate_logit));
}
