// One token's combine, norm and down projection in one launch, with the bits of the two kernels.
//
// An SM has one block, of two teams that each have a thread for each unit. One works out the whole
// norm while the other waits for the block's rows. In the same warps, ptxas makes the norm wait
// for the rows too.
#pragma once

#include "sm70/hc/down.cuh"
#include "sm70/hc/norm.cuh"

enum Barrier { kSquaresSummed = 1, kNormed, kRowsSummed };
using NormedState = uint4[kHcStreams][kHcFusedThreads];

// The sums pair the same lanes and warps as hc_norm's.
template <class Type>
__device__ __forceinline__ void norm_team(const HcNormArgs& args, NormedState& normed) {
  constexpr int kLanes = kWarpSize / kHcStreams;  // that work for one stream in the reductions
  static_assert(kHcFusedThreads <= 2 * kLanes * kWarpSize);
  __shared__ float squares[kHcStreams][2 * kLanes];
  const int thread = threadIdx.x, lane = thread % kWarpSize;
  const bool live = thread < args.stream_units;
  const int unit = live ? thread : 0;

  const Bits16 logit =
      args.injection ? __ldg(static_cast<const Bits16*>(args.injection) + lane / kLanes) : 0;
  const uint4 output = args.block_output ? load_unit(args.block_output, unit) : uint4{};
  StreamUnits weights, state;
  // The weight is volatile, or ptxas moves its load down to its use.
#pragma unroll
  for (int stream = 0; stream < kHcStreams; ++stream) {
    weights.at[stream] =
        load_volatile(static_cast<const uint4*>(args.weight) + stream * args.weight_stride + unit);
    state.at[stream] = load_unit(args.state, stream * args.stream_units + unit);
  }

  const float gain = injection_gain<Type>(logit);
  float sums[kHcStreams];
#pragma unroll
  for (int stream = 0; stream < kHcStreams; ++stream) {
    uint4& values = state.at[stream];
    values = combine<Type>(values, output, __shfl_sync(kAllLanes, gain, stream * kLanes));
    const float sum = add_dot<Type>(0.0f, values, values);
    sums[stream] = live ? sum : 0.0f;
  }
  float* const own = squares[lane / kLanes];
  const float warp_sum = butterfly_sum<kLanes / 2>(scatter_sums<kLanes>(sums, lane));
  if (lane % kLanes == 0) own[thread / kWarpSize] = warp_sum;
  wait_at_barrier<kSquaresSummed>(blockDim.x);

  const auto of_warp = [&](int warp) { return warp * kWarpSize < blockDim.x ? own[warp] : 0.0f; };
  const float scale = inverse_rms(
      args, butterfly_sum<kLanes / 2>(of_warp(lane % kLanes) + of_warp(lane % kLanes + kLanes)));
#pragma unroll
  for (int stream = 0; stream < kHcStreams; ++stream) {
    normed[stream][thread] = normalize<Type>(
        state.at[stream], __shfl_sync(kAllLanes, scale, stream * kLanes), weights.at[stream]);
  }
  arrive_at_barrier<kNormed>(2 * blockDim.x);

  if (blockIdx.x > 0 || !live) return;
#pragma unroll
  for (int stream = 0; stream < kHcStreams; ++stream) {
    const int at = stream * args.stream_units + unit;
    if (args.combined) static_cast<uint4*>(args.combined)[at] = state.at[stream];
    static_cast<uint4*>(args.normed)[at] = normed[stream][thread];
  }
}

template <class Type, int kRows>
__device__ __forceinline__ void down_team(const HcDownArgs& args, const NormedState& normed) {
  __shared__ float partials[kRows][kWarpSize];
  const bool live = threadIdx.x < args.stream_units;
  const int first = blockIdx.x * kRows, rows = args.lowrank_rows + args.injection_rows;

  StreamUnits weights[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const uint4* units = down_row(args, min(first + i, rows - 1)) + (live ? threadIdx.x : 0);
#pragma unroll
    for (int stream = 0; stream < kHcStreams; ++stream) {
      // Volatile, so that it stays ahead of the barrier.
      weights[i].at[stream] = load_volatile(units + stream * args.stream_units);
    }
  }
  wait_at_barrier<kNormed>(2 * blockDim.x);

  float sums[kRows] = {};
#pragma unroll
  for (int stream = 0; stream < kHcStreams; ++stream) {
    const uint4 x = normed[stream][threadIdx.x];
#pragma unroll
    for (int i = 0; i < kRows; ++i) sums[i] = add_dot<Type>(sums[i], weights[i].at[stream], x);
  }
#pragma unroll
  for (int i = 0; i < kRows; ++i) leave_warp_sum(partials[i], live ? sums[i] : 0.0f);
  wait_at_barrier<kRowsSummed>(blockDim.x);
#pragma unroll 1
  for (int i = threadIdx.x / kWarpSize; i < min(kRows, rows - first); i += blockDim.x / kWarpSize) {
    finish_row<Type>(args, 0, first + i, partials[i]);
  }
}

template <class Type, int kRows>
__device__ __forceinline__ void hc_norm_down(const HcNormDownArgs& args) {
  __shared__ NormedState normed;
  if (threadIdx.y == 0) {
    down_team<Type, kRows>(args.down, normed);
  } else {
    norm_team<Type>(args.norm, normed);
  }
}
