// Up projection, gate, mix and gather. A tile is one unit of the output: a warp for each of its
// columns, and in the warp eight lanes for each stream's row. With one rank nothing is swapped.
#pragma once

#include "common/activations.cuh"
#include "common/peer_links.cuh"
#include "common/reductions.cuh"
#include "common/units.cuh"
#include "sm70/hc.h"

// Leaves each token's value of this warp's column in `mixed`.
template <class Type>
__device__ __forceinline__ void mix_column(const HcUpArgs& args, int column, uint4* mixed) {
  const int lane = threadIdx.x % kWarpSize, part = lane % kHcUpLanes;
  const int row = lane / kHcUpLanes * args.hidden + column;
  const auto is_live = [&](int i) { return i * kHcUpLanes + part < args.lowrank_units; };

  uint4 weights[kHcUpUnits] = {}, lowrank[kHcUpUnits] = {};
  Bits16 normed;
  const auto load_token = [&](int token) {
    const uint4* units =
        static_cast<const uint4*>(args.lowrank) + token * args.lowrank_units + part;
#pragma unroll
    for (int i = 0; i < kHcUpUnits; ++i) {
      if (is_live(i)) lowrank[i] = __ldg(units + i * kHcUpLanes);
    }
    normed =
        __ldg(static_cast<const Bits16*>(args.normed) + token * kHcStreams * args.hidden + row);
  };
  const uint4* units = static_cast<const uint4*>(args.weight) + row * args.lowrank_units + part;
#pragma unroll
  for (int i = 0; i < kHcUpUnits; ++i) {
    if (is_live(i)) weights[i] = load_streaming(units + i * kHcUpLanes);
  }
  load_token(0);

#pragma unroll 1
  for (int token = 0; token < args.tokens; ++token) {
    float sum = 0.0f;
#pragma unroll
    for (int i = 0; i < kHcUpUnits; ++i) sum = add_dot<Type>(sum, weights[i], lowrank[i]);
    const float value = from_bits<Type>(normed);
    if (token + 1 < args.tokens) load_token(token + 1);
    const float gate = sigmoid(rounded<Type>(butterfly_sum<kHcUpLanes / 2>(sum)));

    float total = 0.0f;
#pragma unroll
    for (int source = 0; source < kWarpSize; source += kHcUpLanes) {
      total =
          fmaf(__shfl_sync(kAllLanes, gate, source), __shfl_sync(kAllLanes, value, source), total);
    }
    if (lane == 0) {
      reinterpret_cast<Bits16*>(mixed + token)[column % kUnitValues] =
          to_bits<Type>(total * (1.0f / kHcStreams));
    }
  }
}

template <class Type>
__device__ __forceinline__ void hc_up(const HcUpArgs& args) {
  __shared__ uint4 mixed[kHcMaxTokens];
  const PeerLinks& links = args.links;
  const int token = threadIdx.x / kMaxRanks, peer = threadIdx.x % kMaxRanks;
  const bool swaps = token < args.tokens && peer < links.ranks;
  __builtin_assume(args.tokens > 0);

  // In rising order on every rank, which is what keeps ranks of different grids from deadlock.
#pragma unroll 1
  for (int tile = blockIdx.x; tile < args.tiles; tile += gridDim.x) {
    const Link link(links, token * args.tiles + tile, swaps ? peer : links.rank);
    const int column = (links.rank * args.tiles + tile) * kUnitValues + threadIdx.x / kWarpSize;
    mix_column<Type>(args, column, mixed);
    __syncthreads();
    if (swaps) {
      const int unit = (token * links.ranks + peer) * args.tiles + tile;
      store_unit(args.mixed, unit, link.swap(mixed[token]));
    }
    if (tile + gridDim.x < args.tiles) __syncthreads();
  }
}
