// The softmax between prefill's two products, for one window of keys. A block takes a row.
#pragma once

#include "common/reductions.cuh"
#include "sm70/attention/cache.cuh"
#include "sm70/attention/weights.cuh"

// The FP16 weights take the place of the first half of the FP32 scores.
template <class Cache>
__device__ __forceinline__ void softmax(const SoftmaxArgs& args) {
  __shared__ float tops[kSoftmaxMaxThreads / kWarpSize], totals[kSoftmaxMaxThreads / kWarpSize];
  const unsigned row = blockIdx.x, kv_head = blockIdx.y, lane = threadIdx.x % kWarpSize;
  float4* const pieces =
      reinterpret_cast<float4*>(args.scores) + (kv_head * gridDim.x + row) * args.pieces;
  float4 scores[kSoftmaxPieces];
#pragma unroll
  for (int i = 0; i < kSoftmaxPieces; ++i) {
    const int piece = i * blockDim.x + threadIdx.x;
    scores[i] =
        piece < args.pieces ? pieces[piece] : float4{kNoScore, kNoScore, kNoScore, kNoScore};
  }
  const size_t kept_row = kv_head * args.rows + args.first_row + row;
  float2* const stats = reinterpret_cast<float2*>(args.stats) + kept_row;
  const float2 before = args.is_first ? float2{kLowestBase, 0.0f} : *stats;
  const float scale = args.scale * kLog2E * Cache::scale(args.cache, 0, kv_head);
  const float value_scale = Cache::scale(args.cache, 1, kv_head);

  if (const int seen = args.first_seen + row / args.group; seen < 4 * args.pieces) {
#pragma unroll
    for (int i = 0; i < 4 * kSoftmaxPieces; ++i) {
      const int key = (i / 4 * blockDim.x + threadIdx.x) * 4 + i % 4;
      if (key >= seen) (&scores[i / 4].x)[i % 4] = kNoScore;
    }
  }
  float top = before.x;
#pragma unroll
  for (const float4& piece : scores) top = fmaxf(top, largest(piece));
#pragma unroll
  for (int mask = 1; mask < kWarpSize; mask *= 2) {
    top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, mask));
  }
  if (lane == 0) tops[threadIdx.x / kWarpSize] = top;
  __syncthreads();  // and every score has been read
#pragma unroll 1
  for (int warp = 0; warp < blockDim.x / kWarpSize; ++warp) top = fmaxf(top, tops[warp]);

  float total = 0.0f;  // of the weights as rounded, so that they add up to one
#pragma unroll
  for (int i = 0; i < kSoftmaxPieces; ++i) {
    const int piece = i * blockDim.x + threadIdx.x;
    if (piece >= args.pieces) break;
    const float4 exact = weights_of(scores[i], top, scale);
    const uint2 weights = {Fp16::narrow(exact.x, exact.y), Fp16::narrow(exact.z, exact.w)};
    reinterpret_cast<uint2*>(pieces)[piece] = weights;
    const float2 low = to_floats(weights.x), high = to_floats(weights.y);
    total += (low.x + low.y) + (high.x + high.y);
  }
  leave_warp_sum(totals, total);

  // After a few windows, most rows have met their largest score.
  const float shrink = exp2_flushing((before.x - top) * scale);
  if (!args.is_first && shrink != 1.0f) {
    float4* const sums = reinterpret_cast<float4*>(args.sums + kept_row * args.cache.head_size);
#pragma unroll 1
    for (int i = threadIdx.x; i < args.cache.head_size / 4; i += blockDim.x) {
      const float4 sum = sums[i];
      sums[i] = {sum.x * shrink, sum.y * shrink, sum.z * shrink, sum.w * shrink};
    }
  }
  __syncthreads();
  total = sum_of_warps(totals);
  // The sums are divided by this, which thus also applies an E4M3 cache's scale.
  if (threadIdx.x == 0) *stats = {top, fmaf(before.y, shrink, __fdividef(total, value_scale))};
}
