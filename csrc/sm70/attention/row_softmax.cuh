// Turns a step's scores into weights, in their place in shared memory.
#pragma once

#include "common/units.cuh"
#include "sm70/attention/tiles.cuh"
#include "sm70/attention/weights.cuh"

// A thread's part in its row's softmax. Nothing of another row enters, so nor does the batch.
template <int kHeadSize>
struct RowSoftmax {
  static constexpr int kPieces = 8, kLanes = kStepKeys<kHeadSize> / 4 / kPieces;
  float top = kLowestBase, total = 0.0f;

  __device__ __forceinline__ static int row() { return threadIdx.x / kLanes; }
  // Whole warps, for the shuffles.
  __device__ __forceinline__ static bool has_work(int tiles) {
    return threadIdx.x / kWarpSize * kWarpSize < tiles * kTileTokens * kLanes && row() < kBlockRows;
  }

  __device__ __forceinline__ void weigh(StepMemory<kHeadSize>& memory, int first, int end,
                                        float scale) {
    const int lane = threadIdx.x % kLanes;
    const auto piece = [&](int i) -> uint4& { return memory.pieces[i * kLanes + lane][row()]; };
    const auto scores = [&](int i) -> float4& { return reinterpret_cast<float4&>(piece(i)); };
    if (first > 0 || end < kStepKeys<kHeadSize>) {
#pragma unroll 1
      for (int i = 0; i < kPieces; ++i) {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const int key = (i * kLanes + lane) * 4 + j;
          if (key < first || key >= end) (&scores(i).x)[j] = kNoScore;
        }
      }
    }
    const float before = top;
#pragma unroll
    for (int i = 0; i < kPieces; ++i) top = fmaxf(top, largest(scores(i)));
#pragma unroll
    for (int mask = 1; mask < kLanes; mask *= 2) {
      top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, mask));
    }
    const float shrink = exp2_flushing((before - top) * scale);
    if (lane == 0) memory.shrinks[row()] = shrink;
    total *= shrink;
#pragma unroll 4
    for (int i = 0; i < kPieces; ++i) {
      const float4 exact = weights_of(scores(i), top, scale);
      total += (exact.x + exact.y) + (exact.z + exact.w);
      const unsigned low = Fp16::narrow(exact.x, exact.y), high = Fp16::narrow(exact.z, exact.w);
      piece(i) = {low, high, Fp16::narrow(exact.x - to_floats(low).x, exact.y - to_floats(low).y),
                  Fp16::narrow(exact.z - to_floats(high).x, exact.w - to_floats(high).y)};
    }
  }
};
