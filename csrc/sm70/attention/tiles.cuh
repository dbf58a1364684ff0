// Attention's two products for one warp and 8 rows, on either tensor-core instruction.
//
// A row is one head of one query. Between the products the block keeps its rows in shared memory,
// in pieces of four keys: first four FP32 scores, then their weights as four FP16 values and the
// four remainders that rounding left. Multiplying by both keeps FP32's accuracy.
#pragma once

#include "common/tensor_core.cuh"
#include "sm70/attention.h"

// One piece of each row. The padding spreads the pieces over the banks.
using Pieces = uint4[kBlockRows + 2];

template <int kHeadSize>
struct StepMemory {
  uint4 queries[kRowTiles][kHeadSize / kWarpSize][kWarpSize];  // in the order of the lanes
  Pieces pieces[kStepKeys<kHeadSize> / 4];
  float shrinks[kBlockRows];  // of the sums so far, where a row's largest score rose
};

static_assert(sizeof(StepMemory<256>) == kStepBytes<256>);

// The pairs of four keys' values, four columns of each.
using ValuePairs = unsigned[4][2];

#if __CUDA_ARCH__ >= 750

// The scores of 16 keys. A lane holds keys 2 * member and 2 * member + 1, and row number member.
struct ScoreTile {
  float sums[2][4] = {};  // two chains, so that neither waits for the instruction's latency

  __device__ __forceinline__ void add(const unsigned* even, const unsigned* odd, const uint4& row) {
#pragma unroll
    for (int i = 0; i < 4; ++i) mma_m16n8k8(sums[i % 2], even[i], odd[i], word_of(row, i));
  }

  __device__ __forceinline__ void leave(Pieces* pieces, int first_row, unsigned lane) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      uint4& piece = pieces[lane / 8][first_row + lane % 4 * 2 + i];
      reinterpret_cast<float2*>(&piece)[lane / 4 % 2] = {sums[0][i] + sums[1][i],
                                                         sums[0][i + 2] + sums[1][i + 2]};
    }
  }
};

// 32 columns of the weighted values. A lane loads columns 4 * (lane / 4) on, and sums two rows.
struct ValueTile {
  float sums[2][4] = {};

  __device__ __forceinline__ static unsigned key(int i, unsigned lane) { return lane % 4 * 4 + i; }
  __device__ __forceinline__ static unsigned row(int i, unsigned lane) { return lane % 4 * 2 + i; }
  __device__ __forceinline__ float& sum(int row, int i) { return sums[i / 2][i % 2 * 2 + row]; }
  __device__ __forceinline__ static unsigned column(int i, unsigned lane) {
    return lane / 4 * 4 + i;
  }

  // The instruction wants pairs of keys.
  __device__ __forceinline__ static void arrange(ValuePairs& values) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      unsigned &even = values[i & 2][i % 2], &odd = values[(i & 2) + 1][i % 2];
      const unsigned low = __byte_perm(even, odd, 0x5410), high = __byte_perm(even, odd, 0x7632);
      even = low, odd = high;
    }
  }

  __device__ __forceinline__ void add(const ValuePairs& values, const Pieces* pieces, int first_row,
                                      unsigned lane) {
    const uint4 weights = pieces[lane % 4][first_row + lane / 4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int pair = 0; pair < 2; ++pair) {
        mma_m16n8k8(sums[pair], values[i % 2 * 2][pair], values[i % 2 * 2 + 1][pair],
                    word_of(weights, i));
      }
    }
  }
};

#else

// The same, with the lanes and the sums of MmaTile: its tokens are rows here.
struct ScoreTile {
  float sums[2][8] = {};

  __device__ __forceinline__ void add(const unsigned* even, const unsigned* odd, const uint4& row) {
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      mma_m8n8k4(sums[0], word_of(row, i), word_of(row, i + 1), even[i], even[i + 1]);
      mma_m8n8k4(sums[1], word_of(row, i), word_of(row, i + 1), odd[i], odd[i + 1]);
    }
  }

  __device__ __forceinline__ void leave(Pieces* pieces, int first_row, unsigned lane) const {
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      const int row = lane / 16 * 4 + (i & 2) + (lane & 1), member = (i & 4) + (lane & 2);
      reinterpret_cast<float*>(&pieces[member / 2][first_row + row])[MmaTile::group(lane)] =
          scatter_sums<4>({sums[0][i], sums[1][i], sums[0][i + 1], sums[1][i + 1]}, lane);
    }
  }
};

// The quad pairs take different columns. Volta's instruction takes the values as they are stored.
struct ValueTile {
  float sums[8] = {};

  __device__ __forceinline__ static unsigned key(int i, unsigned lane) { return 4 * i + lane % 4; }
  __device__ __forceinline__ static unsigned row(int i, unsigned lane) {
    return lane / 16 * 4 + 2 * i + (lane & 1);
  }
  __device__ __forceinline__ float& sum(int row, int i) {
    return sums[i / 2 * 4 + row * 2 + i % 2];
  }
  __device__ __forceinline__ static unsigned column(int i, unsigned lane) {
    return i / 2 * 16 + (lane & 14) + i % 2;
  }

  __device__ __forceinline__ static void arrange(ValuePairs&) {}

  __device__ __forceinline__ void add(const ValuePairs& values, const Pieces* pieces, int first_row,
                                      unsigned lane) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint4 weights = pieces[i][first_row + MmaTile::member(lane)];
      mma_m8n8k4<true>(sums, weights.x, weights.y, values[i][0], values[i][1]);
      mma_m8n8k4<true>(sums, weights.z, weights.w, values[i][0], values[i][1]);
    }
  }
};

#endif
