// A batch times a packed weight, on the tensor cores. docs/design/linear.md has the design.
//
// A warp takes 32 rows and up to 32 tokens through one split of K (split-K). Its loads decode
// straight into operands, so the loop has no shared memory and no barrier. A block is (lane, split,
// row tile). Splits are added in order, so their number alone decides a token's bits.
#pragma once

#include "common/activations.cuh"
#include "sm70/linear.h"
#include "sm70/linear/mma_step.cuh"

// Whether a format's codes and the products that wait for a scale leave few registers.
template <class RowGroup>
constexpr bool kIsHeavy = RowGroup::kCodeBits == 16 ||
                          (RowGroup::kCodeBits == 8 && RowGroup::kScaling != Scaling::kOperands);

// How many warps an SM should hold, which caps the registers. Volta's sums take four times as many.
template <class RowGroup>
__device__ constexpr int mma_resident_threads(int tiles) {
  const int volta = tiles == 1   ? 16
                    : tiles == 2 ? 12
                                 : 8,
            newer = tiles == 1   ? 32
                    : tiles == 2 ? 24
                                 : 16;
  const int warps = MmaTile::kKeepsGroupsApart ? volta : newer;
  return kWarpSize * (!kIsHeavy<RowGroup> ? warps : warps > 16 ? 16 : warps == 16 ? 12 : 8);
}

// A warp's 32 rows. With SwiGLU, 16 are the gate's and 16 are up rows.
struct RowTile {
  const PackedWeight& weight;
  unsigned index;
  bool swiglu;

  __device__ __forceinline__ unsigned outputs() const {
    return swiglu ? unsigned(weight.rows) / 2 : weight.rows;
  }
  __device__ __forceinline__ unsigned tile_outputs() const {
    return swiglu ? kTileRows / 2 : kTileRows;
  }
  __device__ __forceinline__ unsigned output(unsigned in_tile) const {
    return index * tile_outputs() + (in_tile & tile_outputs() - 1);
  }
  // Past the edge it is the last row again, whose products are dropped.
  __device__ __forceinline__ unsigned row(unsigned in_tile) const {
    return min(output(in_tile), outputs() - 1) + (swiglu && in_tile >= 16 ? outputs() : 0);
  }
};

// Returns the scale of the lane's row, which is loaded beside the first weights.
//
// The weights come a step ahead. x is in L2, and is loaded into the registers just used.
template <class RowGroup, int kTiles>
__device__ __forceinline__ float add_split(MmaTile (&tiles)[kTiles], const RowTile& rows,
                                           const HalfGroup* x, int tokens, int split, int split_k,
                                           const Turn<RowGroup>& turn) {
  constexpr bool kHasRoomToLoadAhead =
      !kIsHeavy<RowGroup> || (RowGroup::kCodeBits < 16 && kTiles < 4);
  const PackedWeight& weight = rows.weight;
  const int member = MmaTile::member(threadIdx.x), stride = split_k * kStepGroups;
  const int row_group_index = kept(rows.row(member * kRowGroupSize) / kRowGroupSize);
  int group = split * kStepGroups + MmaTile::group(threadIdx.x);
  unsigned starts[kTiles];
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    starts[tile] = kept(min(tile * kTileTokens + member, tokens - 1) * weight.groups);
  }
  // Past the end of K, a lane multiplies the last group of x by zero.
  const int end = turn.has_this_lane() ? weight.groups : 0;
  RowGroup next;
  HalfGroup values[kTiles];
  const auto load_weights = [&] {
    next = {};
    load_if(group < end, next, weight, row_group_index, group);
  };
  const auto load_x = [&] {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      values[tile] = HalfGroup::early(x, starts[tile] + min(group, weight.groups - 1));
    }
  };
  load_weights();
  load_x();
  const float row_scale = stream_early(weight.row_scales + rows.row(threadIdx.x));

  // Every warp takes as many turns. Unless ptxas sees that, on sm_70 it waits after each load.
  int left = kept(weight.groups);
#pragma unroll 1
  do {
    const RowGroup row_group = next;
    group += stride;
    if (kHasRoomToLoadAhead) {
      load_weights();
      const AfterLoads later(weight.groups);
#pragma unroll
      for (HalfGroup& of_token : values) later.use(of_token.low.x);
    }
    add_step(tiles, row_group, values, turn);
    if (!kHasRoomToLoadAhead) load_weights();
    load_x();
  } while ((left -= stride) > 0);
  return row_scale;
}

// Calls store(token, output, value) for the first kTiles * 8 tokens of x. The whole block calls it.
// With kAnySplitK, their number need not be that of the block's warps.
template <class RowGroup, int kTiles, bool kAnySplitK = false, class Store>
__device__ __forceinline__ void mma(const RowTile& rows, const HalfGroup* x, int tokens,
                                    int split_k, Store store) {
  constexpr int kTokens = kTiles * kTileTokens;
  extern __shared__ __align__(16) TileRow all_partials[];
  TileRow* const partials = all_partials + threadIdx.z * split_k * kTokens;
  const unsigned lane = threadIdx.x;
  float row_scale;
  int done = 0;
#pragma unroll 1
  do {
    const int split = done + threadIdx.y;
    MmaTile tiles[kTiles] = {};
    Turn<RowGroup> turn{rows.weight.scale_shift};
#pragma unroll 1
    do {
      row_scale = add_split(tiles, rows, x, tokens, split, split_k, turn);
    } while (turn.advance());
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      if (kAnySplitK && split >= split_k) break;
      tiles[tile].leave(partials + split * kTokens + tile * kTileTokens, lane);
    }
  } while (kAnySplitK && (done += blockDim.y) < split_k);
  __syncthreads();

  const bool is_output = lane < rows.tile_outputs() && rows.output(lane) < rows.outputs();
#pragma unroll 1
  for (int token = threadIdx.y; token < min(tokens, kTokens); token += blockDim.y) {
    constexpr int kAtOnce = kTiles == 1 ? 8 : 4;
    float sum = 0.0f;
#pragma unroll 1
    for (int first = 0; first < split_k; first += kAtOnce) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        sum += first + i < split_k ? partials[(first + i) * kTokens + token][lane] : 0.0f;
      }
    }
    __half value = __float2half(sum * RowGroup::kScaledUndo * row_scale);
    if (rows.swiglu) value = gated_value(__shfl_xor_sync(kAllLanes, value, 16), value, true);
    if (is_output) store(token, rows.output(lane), value);
  }
}
