// 32 or 64 tokens for one read of the weights, with the bits of the narrow kernel.
//
// The sums of all eight slices of K would not fit the registers, so the slices come in rounds. The
// warps of a slice each take 16 tokens, and load its steps for each other through shared memory.
#pragma once

#include "sm70/linear/mma.cuh"

template <class Quad, int kTokens, class Store>
__device__ __forceinline__ void mma_wide(const MmaLane& at, int first_token, Store store) {
  constexpr int kTiles = 2, kWarpTokens = kTiles * kMmaTokens,
                kUnits = sizeof(Quad) / sizeof(uint4);
  constexpr int kSharers = kTokens / kWarpTokens, kSlices = kMmaWarps / kSharers;
  __shared__ union {
    uint4 quads[kMmaWarps][kUnits][kWarpSize];
    MmaPartials<kTiles> partials;
  } shared;
  const int sharer = at.warp % kSharers, groups = at.weight.groups;
  float totals[kTokens / kMmaTokens] = {};
  int slice_start = at.warp / kSharers * kQuadPairs;
  Quad next = {};
  at.load(next, slice_start + sharer * kGroupsPerStep);

#pragma unroll 1
  for (int round = 0; round < kSharers; ++round, slice_start += kSlices * kQuadPairs) {
    float sums[kTiles][kQuadRows][8] = {};
#pragma unroll 1
    for (int stage = 0; stage < groups; stage += kSharers * kGroupsPerStep) {
#pragma unroll
      for (int i = 0; i < kUnits; ++i) {
        shared.quads[at.warp][i][at.lane] = reinterpret_cast<const uint4*>(&next)[i];
      }
      __syncthreads();
      const int following = stage + kSharers * kGroupsPerStep;
      const bool ends_round = following >= groups;
      const int ahead =
          slice_start + sharer * kGroupsPerStep + (ends_round ? kSlices * kQuadPairs : following);
      if (ahead < groups && !(ends_round && round + 1 == kSharers)) at.load(next, ahead);
#pragma unroll 1
      for (int step = 0; step < kSharers; ++step) {
        const int start = stage + step * kGroupsPerStep + slice_start;
        if (start >= groups) break;
        HalfGroup x[kTiles];
        at.load(x, first_token + sharer * kWarpTokens, start);
        Quad quad;
#pragma unroll
        for (int i = 0; i < kUnits; ++i) {
          reinterpret_cast<uint4*>(&quad)[i] = shared.quads[at.warp - sharer + step][i][at.lane];
        }
        at.add(sums, x, quad);
      }
      __syncthreads();
    }

    at.leave(shared.partials, sums);
    __syncthreads();
#pragma unroll
    for (int tile = 0; tile < kTokens / kMmaTokens; ++tile) {
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        totals[tile] += shared.partials[slice * kSharers + tile / kTiles]
                                       [tile % kTiles * kMmaTokens + at.warp][at.lane];
      }
    }
    __syncthreads();
  }

  const float row_scale = at.row_scale();
#pragma unroll
  for (int tile = 0; tile < kTokens / kMmaTokens; ++tile) {
    at.finish(first_token + tile * kMmaTokens + at.warp,
              totals[tile] * Quad::kScaledUndo * row_scale, store);
  }
}
