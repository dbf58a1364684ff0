// One step along K on the tensor cores, for each way in which a format's scales come in.
#pragma once

#include "common/row_groups.cuh"
#include "common/tensor_core.cuh"

// A block scale would round in an FP16 operand, so it multiplies FP32 sums. Where the instruction
// adds groups of different scales, they take turns.
template <class RowGroup, int kTiles>
__device__ __forceinline__ void add_block_scaled(MmaTile (&tiles)[kTiles],
                                                 const RowGroup& row_group,
                                                 const HalfGroup (&x)[kTiles], bool is_by_group) {
  const unsigned lane = threadIdx.x, own = MmaTile::group(lane);
  const bool takes_turns = is_by_group && !MmaTile::kKeepsGroupsApart;
#pragma unroll 1
  for (int turn = 0; turn < (takes_turns ? kStepGroups : 1); ++turn) {
    float scales[MmaTile::kSums];
#pragma unroll
    for (int i = 0; i < MmaTile::kSums; ++i) {
      const unsigned owner = MmaTile::owner(i, lane, MmaTile::kKeepsGroupsApart ? own : turn);
      const int same = i & ~MmaTile::kTokenBit;
      scales[i] = i == same ? __shfl_sync(kAllLanes, row_group.block_scale, owner) : scales[same];
    }
#pragma unroll
    for (int first = 0; first < kRowGroupSize; first += MmaTile::kRowsAtOnce) {
      // Never taken. Without a branch, ptxas starts so many products at once that sm_70 spills.
      if (MmaTile::kKeepsGroupsApart && kTiles == 4 && blockDim.x <= first) continue;
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const HalfGroup values = takes_turns && own != turn ? HalfGroup{} : x[tile];
        MmaTile products = {};
#pragma unroll
        for (int i = 0; i < HalfGroup::kPairs; i += 2) products.add(row_group, values, first, i);
#pragma unroll
        for (int at = 0; at < MmaTile::kRowsAtOnce * MmaTile::kSums; ++at) {
          const int row = first + at / MmaTile::kSums, i = at % MmaTile::kSums;
          tiles[tile].sums[row][i] =
              fmaf(products.sums[row][i], scales[i], tiles[tile].sums[row][i]);
        }
      }
    }
  }
}

template <class RowGroup, int kTiles>
__device__ __forceinline__ void add_plain(MmaTile (&tiles)[kTiles], const RowGroup& row_group,
                                          const HalfGroup (&x)[kTiles]) {
#pragma unroll
  for (int i = 0; i < HalfGroup::kPairs; i += 2) {
#pragma unroll
    for (int row = 0; row < kRowGroupSize; row += MmaTile::kRowsAtOnce) {
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) tiles[tile].add(row_group, x[tile], row, i);
    }
  }
}

// As with block scales, but each row has its own: those that the lanes of `group` hold.
template <class RowGroup, int kTiles>
__device__ __forceinline__ void add_row_scaled(MmaTile (&tiles)[kTiles], const RowGroup& row_group,
                                               const HalfGroup (&x)[kTiles], unsigned group) {
  // Either the decoded weights wait in registers, or all tiles' products, whichever take fewer.
  constexpr int kTilesAtOnce = MmaTile::kKeepsGroupsApart ? 1 : kTiles;
  constexpr bool kIsOwn = RowGroup::kHasOneScaleAStep && !MmaTile::kKeepsGroupsApart;
  unsigned scales[MmaTile::kSums];  // of two rows
#pragma unroll
  for (int first = 0; first < kRowGroupSize; first += MmaTile::kRowsAtOnce) {
    // Never taken, as above.
    if (MmaTile::kKeepsGroupsApart && kTiles == 4 && blockDim.x <= first) continue;
#pragma unroll
    for (int i = 0; i < (first % 2 ? 0 : MmaTile::kSums); ++i) {
      const unsigned owner = MmaTile::owner(i, threadIdx.x, group);
      const int same = i & ~MmaTile::kTokenBit;
      const unsigned own = row_group.scale_pair(first);
      scales[i] = kIsOwn ? own : i == same ? __shfl_sync(kAllLanes, own, owner) : scales[same];
    }
#pragma unroll
    for (int start = 0; start < kTiles; start += kTilesAtOnce) {
      MmaTile products[kTilesAtOnce] = {};
#pragma unroll
      for (int i = 0; i < HalfGroup::kPairs; i += 2) {
#pragma unroll
        for (int tile = 0; tile < kTilesAtOnce; ++tile)
          products[tile].add(row_group, x[start + tile], first, i);
      }
#pragma unroll
      for (int tile = 0; tile < kTilesAtOnce; ++tile) {
#pragma unroll
        for (int at = 0; at < MmaTile::kRowsAtOnce * MmaTile::kSums; ++at) {
          const int row = first + at / MmaTile::kSums, i = at % MmaTile::kSums;
          const float2 both = to_floats(scales[i]);
          float& sum = tiles[start + tile].sums[row][i];
          sum = fmaf(products[tile].sums[row][i], row % 2 ? both.y : both.x, sum);
        }
      }
    }
  }
}

// Where the instruction adds a step's groups, it must see one scale a row. With scales for fewer
// groups than a step has, a warp goes along K once for each, and the other lanes hold zeros.
template <class RowGroup>
struct Turn {
  __device__ static constexpr bool may_be_several() {
    if constexpr (RowGroup::kScaling != Scaling::kSumsByRow) {
      return false;
    } else {
      return !RowGroup::kHasOneScaleAStep && !MmaTile::kKeepsGroupsApart;
    }
  }

  int scale_shift;
  unsigned first_group = 0;

  __device__ __forceinline__ bool has_this_lane() const {
    return !may_be_several() || (MmaTile::group(threadIdx.x) ^ first_group) >> scale_shift == 0;
  }
  __device__ __forceinline__ bool advance() {
    return may_be_several() && (first_group += 1 << scale_shift) < kStepGroups;
  }
};

template <class RowGroup, int kTiles>
__device__ __forceinline__ void add_step(MmaTile (&tiles)[kTiles], const RowGroup& row_group,
                                         const HalfGroup (&x)[kTiles], const Turn<RowGroup>& turn) {
  if constexpr (RowGroup::kScaling == Scaling::kOperands) {
    add_plain(tiles, row_group, x);
  } else if constexpr (RowGroup::kScaling == Scaling::kSumsByRowGroup) {
    add_block_scaled(tiles, row_group, x, turn.scale_shift == 0);
  } else {
    static_assert(RowGroup::kScaling == Scaling::kSumsByRow);
    add_row_scaled(tiles, row_group, x,
                   MmaTile::kKeepsGroupsApart ? MmaTile::group(threadIdx.x) : turn.first_group);
  }
}
