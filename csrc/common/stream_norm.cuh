// Residual add and RMSNorm of one token by one block, a group of 16 values a thread. Every kernel
// that norms the stream inlines this, which is why they agree in every bit.
#pragma once

#include "common/packed_weight.h"
#include "common/reductions.cuh"
#include "common/stream_norm.h"
#include "common/units.cuh"

class NormedGroup {
 public:
  // Only loads, so that a caller can start these before it has x.
  __device__ __forceinline__ NormedGroup(const StreamNorm& norm, size_t token, int groups)
      : norm_(norm), groups_(groups) {
    const int group = min(int(threadIdx.x), groups - 1);
    first_quad_ = (token * groups + group) * kQuads;
    weight_ = HalfGroup::early(norm.weight, group);
    if (!norm.residual) return;
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      reinterpret_cast<uint4&>(sums_[i]) =
          load_early(reinterpret_cast<const uint4*>(norm.residual) + first_quad_ + i);
    }
  }

  // The whole block calls this, threads past the token's end too.
  __device__ __forceinline__ HalfGroup apply(const HalfGroup& x, bool keeps_sum) {
    __shared__ float partials[kWarpSize];
    if (!start_early_loads()) return {};  // which also ends the last token's use of `partials`
    const bool live = threadIdx.x < groups_;
    float squares = 0.0f;
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const float2 low = to_floats(x.pair(2 * i)), high = to_floats(x.pair(2 * i + 1));
      float4& s = sums_[i];
      s = {s.x + low.x, s.y + low.y, s.z + high.x, s.w + high.y};
      squares = fmaf(s.w, s.w, fmaf(s.z, s.z, fmaf(s.y, s.y, fmaf(s.x, s.x, squares))));
      if (keeps_sum && live) reinterpret_cast<float4*>(norm_.sum)[first_quad_ + i] = s;
    }
    leave_warp_sum(partials, live ? squares : 0.0f);
    __syncthreads();
    const float mean = divide_full(sum_of_warps(partials), groups_ * kGroupSize);
    const float inverse_rms = rsqrt_approx(mean + norm_.eps);
    const auto unit = [&](const float4& a, const float4& b, const uint4& weights) {
      const float sums[] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
      return make_unit<Fp16>([&](int i) {
        const float scaled = sums[i] * inverse_rms;
        return fmaf(scaled, value_of<Fp16>(weights, i), scaled);
      });
    };
    return {unit(sums_[0], sums_[1], weight_.low), unit(sums_[2], sums_[3], weight_.high)};
  }

 private:
  static constexpr int kQuads = kGroupSize / 4;
  const StreamNorm& norm_;
  int groups_;
  size_t first_quad_;
  HalfGroup weight_;
  float4 sums_[kQuads] = {};
};
