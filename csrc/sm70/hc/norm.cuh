// Combine and RMSNorm: a block for each stream of each token, a thread for each unit.
#pragma once

#include "common/activations.cuh"
#include "common/reductions.cuh"
#include "common/units.cuh"
#include "sm70/hc.h"

// A missing logit is 0, which is a gain of 1.
template <class Type>
__device__ __forceinline__ float injection_gain(Bits16 logit) {
  return 2.0f * sigmoid(from_bits<Type>(logit) * (1.0f / kHcStreams));
}

template <class Type>
__device__ __forceinline__ uint4 combine(const uint4& state, const uint4& output, float gain) {
  return make_unit<Type>(
      [&](int i) { return fmaf(value_of<Type>(output, i), gain, value_of<Type>(state, i)); });
}

__device__ __forceinline__ float inverse_rms(const HcNormArgs& args, float squares) {
  return rsqrt_approx(divide_full(squares, args.stream_units * kUnitValues) + args.eps);
}

template <class Type>
__device__ __forceinline__ uint4 normalize(const uint4& state, float scale, const uint4& weight) {
  return make_unit<Type>([&](int i) {
    const float scaled = value_of<Type>(state, i) * scale;
    return fmaf(scaled, value_of<Type>(weight, i), scaled);
  });
}

template <class Type>
__device__ __forceinline__ void hc_norm(const HcNormArgs& args) {
  __shared__ float partials[kHcMaxThreads / kWarpSize];
  const int row = blockIdx.x, thread = threadIdx.x;
  const bool live = thread < args.stream_units;
  const int unit = live ? thread : 0, at = row * args.stream_units + unit;

  // The weight alone comes from DRAM, so it is asked for first. ptxas would move that load down to
  // its use, but keeps the order of volatile loads.
  uint4 weight = {};
  if (args.weight) {
    weight = load_volatile(static_cast<const uint4*>(args.weight) +
                           row % kHcStreams * args.weight_stride + unit);
  }
  // Predicated, with no branch round the combine: loads in a branch wait for those before it.
  const uint4 before = load_volatile(static_cast<const uint4*>(args.state) + at);
  const uint4 output =
      args.block_output ? load_unit(args.block_output, row / kHcStreams * args.stream_units + unit)
                        : uint4{};
  const Bits16 logit = args.injection ? __ldg(static_cast<const Bits16*>(args.injection) + row) : 0;
  const uint4 state = combine<Type>(before, output, injection_gain<Type>(logit));
  if (live && args.combined) static_cast<uint4*>(args.combined)[at] = state;
  if (!args.weight) return;

  leave_warp_sum(partials, live ? add_dot<Type>(0.0f, state, state) : 0.0f);
  __syncthreads();
  const uint4 normed = normalize<Type>(state, inverse_rms(args, sum_of_warps(partials)), weight);
  if (live) static_cast<uint4*>(args.normed)[at] = normed;
}
