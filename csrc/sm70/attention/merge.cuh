// Flash-decoding's second pass: adds a row's splits in a fixed order, and divides by the sum of
// their weights.
#pragma once

#include "common/activations.cuh"
#include "sm70/attention/cache.cuh"
#include "sm70/attention/weights.cuh"
#include "sm70/attention/work.cuh"

// Four values of a softmax-weighted sum whose weights are 2^(score - base).
struct WeightedSum {
  float base = kLowestBase, total = 0.0f;
  float4 sum = {};

  // For every part's base, before the first add().
  __device__ __forceinline__ void reach(float other_base) { base = fmaxf(base, other_base); }

  __device__ __forceinline__ void add(const float2& stats, const float4& part) {
    const float weight = exp2_flushing(stats.x - base);
    total = fmaf(weight, stats.y, total);
    sum = {fmaf(weight, part.x, sum.x), fmaf(weight, part.y, sum.y), fmaf(weight, part.z, sum.z),
           fmaf(weight, part.w, sum.w)};
  }

  __device__ __forceinline__ float2 stats() const { return {base, total}; }
};

template <class Cache>
__device__ __forceinline__ void merge(const DecodeArgs& args) {
  constexpr int kFloat4s = kMergeColumns / 4, kTeams = kMergeThreads / kFloat4s;
  constexpr int kWarps = kMergeThreads / kWarpSize, kLoadsInFlight = 5;
  __shared__ float4 sums[kWarps][kFloat4s];
  __shared__ float2 stats[kWarps];
  const int head_size = args.cache.head_size;
  const int head = blockIdx.x * kMergeColumns / head_size,
            column = blockIdx.x * kMergeColumns % head_size;
  const int sequence_index = blockIdx.y / args.max_queries, query = blockIdx.y % args.max_queries;
  const Sequence sequence(args, sequence_index);
  const float factor = Cache::factor(args.cache, 1, head / args.group);
  const int counted = args.split_counts[sequence_index];  // only of a sequence that had work
  if (query >= sequence.queries) return;
  const int splits = sequence.length > 0 ? counted : 0;
  const int first = first_partial(args, sequence_index, query, head), four = threadIdx.x % kFloat4s;
  const size_t at =
      (size_t(sequence.first_query + query) * gridDim.x + blockIdx.x) * kFloat4s + four;
  const uint2 gates = args.gates ? __ldg(static_cast<const uint2*>(args.gates) + at) : uint2{};

  WeightedSum own;
#pragma unroll 1
  for (int start = threadIdx.x / kFloat4s; start < splits; start += kLoadsInFlight * kTeams) {
    float2 part_stats[kLoadsInFlight];
    float4 parts[kLoadsInFlight];
    WeightedSum next;
    next.reach(own.base);
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int split = start + i * kTeams, partial = first + min(split, splits - 1);
      part_stats[i] = __ldg(reinterpret_cast<const float2*>(args.partial_stats) + partial);
      parts[i] = __ldg(
          reinterpret_cast<const float4*>(args.partial_values + partial * head_size + column) +
          four);
      if (split >= splits) part_stats[i].x = kNoScore;
      next.reach(part_stats[i].x);
    }
    next.add(own.stats(), own.sum);
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) next.add(part_stats[i], parts[i]);
    own = next;
  }

  WeightedSum warp;
  warp.reach(fmaxf(own.base, __shfl_xor_sync(kAllLanes, own.base, kFloat4s)));
  warp.reach(__shfl_xor_sync(kAllLanes, warp.base, 2 * kFloat4s));
  warp.add(own.stats(), own.sum);
  const auto over_teams = [](float value) {
    value += __shfl_xor_sync(kAllLanes, value, kFloat4s);
    return value + __shfl_xor_sync(kAllLanes, value, 2 * kFloat4s);
  };
  const float4 sum = {over_teams(warp.sum.x), over_teams(warp.sum.y), over_teams(warp.sum.z),
                      over_teams(warp.sum.w)};
  const float total = over_teams(warp.total);
  if (threadIdx.x % kWarpSize < kFloat4s) sums[threadIdx.x / kWarpSize][four] = sum;
  if (threadIdx.x % kWarpSize == 0) stats[threadIdx.x / kWarpSize] = {warp.base, total};
  __syncthreads();
  if (threadIdx.x >= kFloat4s) return;

  WeightedSum all;
#pragma unroll
  for (int other = 0; other < kWarps; ++other) all.reach(stats[other].x);
#pragma unroll
  for (int other = 0; other < kWarps; ++other) all.add(stats[other], sums[other][four]);
  const float scale = all.total == 0.0f ? 0.0f : divide_full(factor, all.total);
  const auto pair = [&](float low, float high, unsigned gate_pair) {
    const unsigned values = Fp16::narrow(low * scale, high * scale);
    return args.gates ? gated_pair(values, gate_pair, false) : values;
  };
  static_cast<uint2*>(args.out)[at] = {pair(all.sum.x, all.sum.y, gates.x),
                                       pair(all.sum.z, all.sum.w, gates.y)};
}
