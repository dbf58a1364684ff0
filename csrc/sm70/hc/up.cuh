// Up projection, gate, mix and gather. A warp has one column of the output, and in the warp eight
// lanes have each stream's row.
#pragma once

#include "common/activations.cuh"
#include "common/peer_links.cuh"
#include "common/reductions.cuh"
#include "common/units.cuh"
#include "sm70/hc.h"

// Calls store(token, bits) in lane 0.
template <class Type, class Store>
__device__ __forceinline__ void mix_column(const HcUpArgs& args, int column, int tokens,
                                           Store store) {
  const int lane = threadIdx.x % kWarpSize, part = lane % kHcUpLanes;
  const int row = lane / kHcUpLanes * args.hidden + column;
  const auto is_live = [&](int i) { return i * kHcUpLanes + part < args.lowrank_units; };

  __builtin_assume(tokens > 0);
  uint4 weights[kHcUpUnits] = {}, lowrank[kHcUpUnits] = {};
  // Volatile, as the weights are, or ptxas moves its load behind the wait for them.
  const volatile unsigned* const pairs = static_cast<const unsigned*>(args.normed) + row / 2;
  unsigned normed_pair = *pairs;
  const auto load_token = [&](int token) {
    const uint4* units =
        static_cast<const uint4*>(args.lowrank) + token * args.lowrank_units + part;
#pragma unroll
    for (int i = 0; i < kHcUpUnits; ++i) {
      if (is_live(i)) lowrank[i] = __ldg(units + i * kHcUpLanes);
    }
  };
  const uint4* units = static_cast<const uint4*>(args.weight) + row * args.lowrank_units + part;
#pragma unroll
  for (int i = 0; i < kHcUpUnits; ++i) {
    if (is_live(i)) weights[i] = load_volatile(units + i * kHcUpLanes);
  }
  load_token(0);

#pragma unroll 1
  for (int token = 0; token < tokens; ++token) {
    float sum = 0.0f;
#pragma unroll
    for (int i = 0; i < kHcUpUnits; ++i) sum = add_dot<Type>(sum, weights[i], lowrank[i]);
    const float value = from_bits<Type>(normed_pair >> (column & 1) * 16);
    if (token + 1 < tokens) {
      load_token(token + 1);
      normed_pair = pairs[(token + 1) * kHcStreams * args.hidden / 2];
    }
    const float gate = sigmoid(rounded<Type>(butterfly_sum<kHcUpLanes / 2>(sum)));

    float total = 0.0f;
#pragma unroll
    for (int source = 0; source < kWarpSize; source += kHcUpLanes) {
      total =
          fmaf(__shfl_sync(kAllLanes, gate, source), __shfl_sync(kAllLanes, value, source), total);
    }
    if (lane == 0) store(token, to_bits<Type>(total * (1.0f / kHcStreams)));
  }
}

// One token on one rank, with nothing between the launch and its loads.
template <class Type>
__device__ __forceinline__ void hc_up_single(const HcUpArgs& args) {
  const int column = (blockIdx.x * blockDim.x + threadIdx.x) / kWarpSize;
  mix_column<Type>(args, column, 1,
                   [&](int, Bits16 bits) { static_cast<Bits16*>(args.mixed)[column] = bits; });
}

// A block has a tile: the eight columns of one unit, which it then swaps with any peers.
template <class Type, bool kOneToken>
__device__ __forceinline__ void hc_up(const HcUpArgs& args) {
  __shared__ uint4 mixed[kHcMaxTokens];
  const int tokens = kOneToken ? 1 : args.tokens;
  const PeerLinks& links = args.links;
  const int token = threadIdx.x / kMaxRanks, peer = threadIdx.x % kMaxRanks;
  const bool swaps = token < tokens && peer < links.ranks;

  // In rising order on every rank, which is what keeps ranks of different grids from deadlock.
#pragma unroll 1
  for (int tile = blockIdx.x; tile < args.tiles; tile += gridDim.x) {
    const Link link(links, token * args.tiles + tile, swaps ? peer : links.rank);
    const int column = (links.rank * args.tiles + tile) * kUnitValues + threadIdx.x / kWarpSize;
    mix_column<Type>(args, column, tokens, [&](int token, Bits16 bits) {
      reinterpret_cast<Bits16*>(mixed + token)[column % kUnitValues] = bits;
    });
    __syncthreads();
    if (swaps) {
      const int unit = (token * links.ranks + peer) * args.tiles + tile;
      store_unit(args.mixed, unit, link.swap(mixed[token]));
    }
    if (tile + gridDim.x < args.tiles) __syncthreads();
  }
}
