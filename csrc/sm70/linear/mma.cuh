// A small batch times a packed weight, on Volta's tensor cores.
//
// A block owns 32 outputs. The eight lanes of a quad pair hold its eight quads and eight tokens,
// and the warp's four quad pairs take four consecutive groups, so loads are coalesced and decode
// straight into operands. Warps split K and are added in order: a token's bits depend neither on
// the batch size nor on its place in the batch.
#pragma once

#include "common/quads.cuh"
#include "common/reductions.cuh"
#include "sm70/linear.h"

// Where m8n8k4 leaves FP32 accumulator i of a lane, as members of its quad pair.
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

template <class Quad, int kTiles>
__device__ __forceinline__ void mma_linear(const MmaArgs& args) {
  constexpr int kQuadPairs = 4, kGroupsPerStep = kMmaWarps * kQuadPairs;
  static_assert(kMmaWarps == kMmaTokens && kMmaRows == kWarpSize, "a warp writes one token");
  __shared__ float partials[kMmaWarps][kTiles * kMmaTokens][kMmaRows + 1];
  const PackedWeight& weight = args.weight;
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  const int quad_pair = lane / 4 % kQuadPairs, member = lane % 4 + lane / 16 * 4;
  const int first_token = blockIdx.x * kTiles * kMmaTokens, first_row = blockIdx.y * kMmaRows;

  // Lanes past an edge reread the last quad, token or group; their products are dropped or zero.
  const int quad_index = min(first_row / kQuadRows + member, (weight.rows - 1) / kQuadRows);
  const int last_group = weight.groups - 1;
  float sums[kTiles][kQuadRows][8] = {};
  Quad next;
  next.load(weight, quad_index, min(warp * kQuadPairs + quad_pair, last_group));

#pragma unroll 1
  for (int start = warp * kQuadPairs; start < weight.groups; start += kGroupsPerStep) {
    const int group = start + quad_pair;
    HalfGroup x[kTiles] = {};
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const int token = min(first_token + tile * kMmaTokens + member, args.tokens - 1);
      if (group <= last_group) x[tile] = HalfGroup::load(args.x, token * weight.groups + group);
    }
    const Quad quad = next;
    if (start + kGroupsPerStep < weight.groups) {
      next.load(weight, quad_index, min(group + kGroupsPerStep, last_group));
    }
    if constexpr (Quad::kHasBlockScale) {
      add_scaled_products(sums, x, quad, lane);
    } else {
      add_products(sums, x, quad);
    }
  }

  const int row = first_row + lane;
  const float row_scale = load_streaming(weight.row_scales + min(row, weight.rows - 1));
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
  __syncthreads();

#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    const int token = tile * kMmaTokens + warp;
    float sum = 0.0f;
#pragma unroll
    for (int other = 0; other < kMmaWarps; ++other) sum += partials[other][token][lane];
    if (row < weight.rows && first_token + token < args.tokens) {
      static_cast<__half*>(args.out)[size_t(first_token + token) * weight.rows + row] =
          __float2half(sum * Quad::kScaledUndo * row_scale);
    }
  }
}
