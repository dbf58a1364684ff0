// A small batch times a packed weight, on Volta's tensor cores.
//
// A block owns 32 rows. The eight lanes of a quad pair hold its eight quads and eight tokens,
// and the warp's four quad pairs take four consecutive groups, so loads are coalesced and decode
// straight into operands. Warps split K and are added in order: a token's bits depend neither on
// the batch size nor on its place in the batch.
#pragma once

#include "common/activations.cuh"
#include "common/quads.cuh"
#include "common/reductions.cuh"
#include "sm70/linear.h"

// A warp is four quad pairs, and each does an m8n8k4 of its own. Member m of a quad pair supplies
// token m and quad m:
//
//   lane        0-3   4-7   8-11  12-15 16-19 20-23 24-27 28-31
//   quad pair   0     1     2     3     0     1     2     3
//   member      0-3   0-3   0-3   0-3   4-7   4-7   4-7   4-7
//
// The 8 x 8 sums come back scattered. "m.i" is FP32 accumulator i of member m:
//
//             quad 0    1    2    3    4    5    6    7
//   token 0      0.0  0.1  2.0  2.1  0.4  0.5  2.4  2.5
//   token 1      1.0  1.1  3.0  3.1  1.4  1.5  3.4  3.5
//   token 2      0.2  0.3  2.2  2.3  0.6  0.7  2.6  2.7
//   token 3      1.2  1.3  3.2  3.3  1.6  1.7  3.6  3.7
//   tokens 4 to 7: the same, in members 4 to 7
__device__ __forceinline__ int token_of_sum(int i, int lane) {
  return lane / 16 * 4 + (i & 2) + (lane & 1);
}

__device__ __forceinline__ int quad_of_sum(int i, int lane) { return (i & 5) + (lane & 2); }

template <class Quad, int kTiles>
__device__ __forceinline__ void add_products(float (&sums)[kTiles][kQuadRows][8],
                                             const HalfGroup (&x)[kTiles], const Quad& quad) {
#pragma unroll
  for (int i = 0; i < HalfGroup::kPairs; i += 2) {
#pragma unroll
    for (int row = 0; row < kQuadRows; ++row) {
      const unsigned low = quad.scaled_pair(row, i), high = quad.scaled_pair(row, i + 1);
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        mma_m8n8k4(sums[tile][row], x[tile].pair(i), x[tile].pair(i + 1), low, high);
      }
    }
  }
}

// A block scale would round in an FP16 operand, so it multiplies each group's FP32 sums.
template <class Quad, int kTiles>
__device__ __forceinline__ void add_scaled_products(float (&sums)[kTiles][kQuadRows][8],
                                                    const HalfGroup (&x)[kTiles], const Quad& quad,
                                                    int lane) {
  float scales[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int owner = quad_of_sum(i, lane) % 4 + (lane & 12) + i / 4 * 16;
    scales[i] = i & 2 ? scales[i & 5] : __shfl_sync(kAllLanes, quad.block_scale, owner);
  }
#pragma unroll
  for (int row = 0; row < kQuadRows; ++row) {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      float products[8] = {};
#pragma unroll
      for (int i = 0; i < HalfGroup::kPairs; i += 2) {
        mma_m8n8k4(products, x[tile].pair(i), x[tile].pair(i + 1), quad.scaled_pair(row, i),
                   quad.scaled_pair(row, i + 1));
      }
#pragma unroll
      for (int i = 0; i < 8; ++i)
        sums[tile][row][i] = fmaf(products[i], scales[i], sums[tile][row][i]);
    }
  }
}

constexpr int kQuadPairs = 4, kGroupsPerStep = kMmaWarps * kQuadPairs;
static_assert(kMmaWarps == kMmaTokens && kMmaRows == kWarpSize, "a warp writes one token");

template <int kTiles>
using MmaPartials = float[kMmaWarps][kTiles * kMmaTokens][kMmaRows + 1];

// A thread's place in one block of rows. In a gated product, 16 are the gate's and 16 are up rows.
// Lanes past an edge reread the last quad, token or group; their products are dropped or zero.
struct MmaLane {
  const PackedWeight& weight;
  const void* x;
  int tokens;
  bool gated;
  int block;
  int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  int quad_pair = lane / 4 % kQuadPairs, member = lane % 4 + lane / 16 * 4;
  int quad_index = row(member * kQuadRows) / kQuadRows;

  __device__ __forceinline__ int outputs() const { return weight.rows >> gated; }
  __device__ __forceinline__ int output(int in_block) const {
    return block * (kMmaRows >> gated) + in_block % (kMmaRows >> gated);
  }
  __device__ __forceinline__ int row(int in_block) const {
    return min(output(in_block), outputs() - 1) + (gated && in_block >= 16 ? outputs() : 0);
  }

  // `start` is the first of the warp's four groups.
  template <class Quad>
  __device__ __forceinline__ void load(Quad& quad, int start) const {
    quad.load(weight, quad_index, min(start + quad_pair, weight.groups - 1));
  }

  template <int kTiles>
  __device__ __forceinline__ void load(HalfGroup (&values)[kTiles], int first_token,
                                       int start) const {
    const int group = start + quad_pair;
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const int token = min(first_token + tile * kMmaTokens + member, tokens - 1);
      values[tile] = {};
      if (group < weight.groups) values[tile] = HalfGroup::load(x, token * weight.groups + group);
    }
  }

  template <class Quad, int kTiles>
  __device__ __forceinline__ void add(float (&sums)[kTiles][kQuadRows][8],
                                      const HalfGroup (&values)[kTiles], const Quad& quad) const {
    if constexpr (Quad::kHasBlockScale) {
      add_scaled_products(sums, values, quad, lane);
    } else {
      add_products(sums, values, quad);
    }
  }

  template <int kTiles>
  __device__ __forceinline__ void leave(MmaPartials<kTiles>& partials,
                                        const float (&sums)[kTiles][kQuadRows][8]) const {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int token = token_of_sum(i, lane), quad = quad_of_sum(i, lane);
        const auto& rows = sums[tile];
        partials[warp][tile * kMmaTokens + token][quad * kQuadRows + quad_pair] =
            scatter_sums<4>({rows[0][i], rows[1][i], rows[2][i], rows[3][i]}, lane);
      }
    }
  }

  __device__ __forceinline__ float row_scale() const {
    return load_streaming(weight.row_scales + row(lane));
  }

  // Each lane has the scaled sum of its row.
  template <class Store>
  __device__ __forceinline__ void finish(int token, float sum, Store store) const {
    __half value = __float2half(sum);
    if (gated) value = gated_value(__shfl_xor_sync(kAllLanes, value, 16), value, true);
    if (token < tokens && lane < kMmaRows >> gated && output(lane) < outputs()) {
      store(token, output(lane), value);
    }
  }
};

// Up to 16 tokens: each warp takes its slice of K straight from memory.
template <class Quad, int kTiles, bool kLoadsAhead = true, class Store>
__device__ __forceinline__ void mma_narrow(const MmaLane& at, MmaPartials<kTiles>& partials,
                                           Store store) {
  float sums[kTiles][kQuadRows][8] = {};
  Quad next;
  if (kLoadsAhead) at.load(next, at.warp * kQuadPairs);

#pragma unroll 1
  for (int start = at.warp * kQuadPairs; start < at.weight.groups; start += kGroupsPerStep) {
    HalfGroup x[kTiles];
    at.load(x, 0, start);
    if (!kLoadsAhead) at.load(next, start);
    const Quad quad = next;
    if (kLoadsAhead && start + kGroupsPerStep < at.weight.groups) {
      at.load(next, start + kGroupsPerStep);
    }
    at.add(sums, x, quad);
  }

  const float row_scale = at.row_scale();
  at.leave(partials, sums);
  __syncthreads();
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    const int token = tile * kMmaTokens + at.warp;
    float sum = 0.0f;
#pragma unroll
    for (int slice = 0; slice < kMmaWarps; ++slice) sum += partials[slice][token][at.lane];
    at.finish(token, sum * Quad::kScaledUndo * row_scale, store);
  }
}
