// Where the builds differ: Volta's m8n8k4, or from sm_75 on m16n8k8.
//
// A warp multiplies a tile of 8 row groups by 8 tokens, over a step of 4 groups. Either way a lane
// holds one group of row group number member(lane), and the same group of token number
// member(lane). add() takes four values of each, from pair i on, and kRowsAtOnce rows of the row
// group.
#pragma once

#include "common/half_pairs.cuh"
#include "common/reductions.cuh"
#include "common/tensor_core.h"

#if __CUDA_ARCH__ >= 750

__device__ __forceinline__ void mma_m16n8k8(float& c0, float& c1, float& c2, float& c3, unsigned a0,
                                            unsigned a1, unsigned b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, "
      "{%0, %1, %2, %3};"
      : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3)
      : "r"(a0), "r"(a1), "r"(b));
}

__device__ __forceinline__ void mma_m16n8k8(float (&c)[4], unsigned a0, unsigned a1, unsigned b) {
  mma_m16n8k8(c[0], c[1], c[2], c[3], a0, a1, b);
}

// The instruction adds the four groups. Lane 4m + g ends with row group m for tokens 2g and 2g + 1.
struct MmaTile {
  static constexpr bool kKeepsGroupsApart = false;
  static constexpr int kRowsAtOnce = 2;
  // A lane's sums of one row, and the bit of their index that changes only the token.
  static constexpr int kSums = 2, kTokenBit = 1;
  float sums[kRowGroupSize][kSums];

  __device__ __forceinline__ static unsigned member(unsigned lane) { return lane / 4; }
  __device__ __forceinline__ static unsigned group(unsigned lane) { return lane % 4; }

  template <class RowGroup>
  __device__ __forceinline__ void add(const RowGroup& weights, const HalfGroup& x, int row, int i) {
#pragma unroll
    for (int pair = i; pair < i + 2; ++pair) {
      mma_m16n8k8(sums[row][0], sums[row][1], sums[row + 1][0], sums[row + 1][1],
                  weights.scaled_pair(row, pair), weights.scaled_pair(row + 1, pair), x.pair(pair));
    }
  }

  // The lane that holds the row group of this lane's sum i, in `group`.
  __device__ __forceinline__ static unsigned owner(int, unsigned lane, unsigned group) {
    return lane / 4 * 4 + group;
  }

  __device__ __forceinline__ void leave(TileRow* by_token, unsigned lane) const {
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      *reinterpret_cast<float4*>(by_token[2 * group(lane) + i] + member(lane) * kRowGroupSize) = {
          sums[0][i], sums[1][i], sums[2][i], sums[3][i]};
    }
  }
};

#else

#define MMA_M8N8K4(layout)                                                                  \
  asm("mma.sync.aligned.m8n8k4.row." layout                                                 \
      ".f32.f16.f16.f32 {%0, %1, %2, %3, %4, %5, %6, %7}, {%8, %9}, {%10, %11}, "           \
      "{%0, %1, %2, %3, %4, %5, %6, %7};"                                                   \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]), "+f"(c[4]), "+f"(c[5]), "+f"(c[6]), \
        "+f"(c[7])                                                                          \
      : "r"(a0), "r"(a1), "r"(b0), "r"(b1))

// A lane's four values of b run along K, or with kAcrossK, across it.
template <bool kAcrossK = false>
__device__ __forceinline__ void mma_m8n8k4(float (&c)[8], unsigned a0, unsigned a1, unsigned b0,
                                           unsigned b1) {
  if constexpr (kAcrossK) {
    MMA_M8N8K4("row");
  } else {
    MMA_M8N8K4("col");
  }
}

// A warp is four quad pairs. Each does a product of its own, here that of one group:
//
//   lane        0-3   4-7   8-11  12-15 16-19 20-23 24-27 28-31
//   group       0     1     2     3     0     1     2     3
//   member      0-3   0-3   0-3   0-3   4-7   4-7   4-7   4-7
//
// So there are four times as many sums, and they come back scattered. "m.i" is sum i of member m:
//
//             row group 0    1    2    3    4    5    6    7
//   token 0      0.0  0.1  2.0  2.1  0.4  0.5  2.4  2.5
//   token 1      1.0  1.1  3.0  3.1  1.4  1.5  3.4  3.5
//   token 2      0.2  0.3  2.2  2.3  0.6  0.7  2.6  2.7
//   token 3      1.2  1.3  3.2  3.3  1.6  1.7  3.6  3.7
//   tokens 4 to 7: the same, in members 4 to 7
struct MmaTile {
  static constexpr bool kKeepsGroupsApart = true;
  static constexpr int kRowsAtOnce = 1;
  static constexpr int kSums = 8, kTokenBit = 2;
  float sums[kRowGroupSize][kSums];

  __device__ __forceinline__ static unsigned member(unsigned lane) {
    return lane % 4 + lane / 16 * 4;
  }
  __device__ __forceinline__ static unsigned group(unsigned lane) { return lane / 4 % 4; }

  template <class RowGroup>
  __device__ __forceinline__ void add(const RowGroup& weights, const HalfGroup& x, int row, int i) {
    mma_m8n8k4(sums[row], x.pair(i), x.pair(i + 1), weights.scaled_pair(row, i),
               weights.scaled_pair(row, i + 1));
  }

  __device__ __forceinline__ static unsigned owner(int i, unsigned lane, unsigned group) {
    return (i & 1) + (lane & 2) + group * 4 + i / 4 * 16;
  }

  __device__ __forceinline__ void leave(TileRow* by_token, unsigned lane) const {
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      const int token = lane / 16 * 4 + (i & 2) + (lane & 1), row_group = (i & 5) + (lane & 2);
      by_token[token][row_group * kRowGroupSize + group(lane)] =
          scatter_sums<4>({sums[0][i], sums[1][i], sums[2][i], sums[3][i]}, lane);
    }
  }
};

#endif
