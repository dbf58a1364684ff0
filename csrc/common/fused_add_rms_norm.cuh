// Residual add and RMSNorm of one token, a group of 16 values a thread. Every kernel that norms the
// stream inlines this, which is why they agree in every bit.
#pragma once

#include "common/fused_add_rms_norm.h"
#include "common/packed_weight.h"
#include "common/reductions.cuh"
#include "common/units.cuh"

class NormedGroup {
 public:
  // Only loads, so that a caller can start these before it has x.
  __device__ __forceinline__ NormedGroup(const FusedAddRmsNorm& norm, size_t token, int groups,
                                         unsigned thread = threadIdx.x)
      : norm_(norm), groups_(groups), thread_(thread) {
    const int group = min(int(thread), groups - 1);
    first_float4_ = (token * groups + group) * kFloat4s;
    weight_ = HalfGroup::early(norm.weight, group);
    if (!norm.residual) return;
#pragma unroll
    for (int i = 0; i < kFloat4s; ++i) {
      reinterpret_cast<uint4&>(sums_[i]) =
          load_early(reinterpret_cast<const uint4*>(norm.residual) + first_float4_ + i);
    }
  }

  // For a block that has the whole token. All of it calls this, threads past the token's end too.
  __device__ __forceinline__ HalfGroup apply(const HalfGroup& x, bool keeps_sum) {
    __shared__ float partials[kWarpSize];
    if (!start_early_loads()) return {};  // which also ends the last token's use of `partials`
    leave_warp_sum(partials, add(x, keeps_sum));
    __syncthreads();
    return scaled_by(sum_of_warps(partials));
  }

  // Returns the sum of this group's squares.
  __device__ __forceinline__ float add(const HalfGroup& x, bool keeps_sum) {
    const bool live = thread_ < groups_;
    float squares = 0.0f;
#pragma unroll
    for (int i = 0; i < kFloat4s; ++i) {
      const float2 low = to_floats(x.pair(2 * i)), high = to_floats(x.pair(2 * i + 1));
      float4& s = sums_[i];
      s = {s.x + low.x, s.y + low.y, s.z + high.x, s.w + high.y};
      squares = fmaf(s.w, s.w, fmaf(s.z, s.z, fmaf(s.y, s.y, fmaf(s.x, s.x, squares))));
      if (keeps_sum && live) reinterpret_cast<float4*>(norm_.sum)[first_float4_ + i] = s;
    }
    return live ? squares : 0.0f;
  }

  __device__ __forceinline__ HalfGroup scaled_by(float squares_of_token) const {
    const float mean = divide_full(squares_of_token, groups_ * kGroupSize);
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
  static constexpr int kFloat4s = kGroupSize / 4;
  const FusedAddRmsNorm& norm_;
  int groups_;
  unsigned thread_;
  size_t first_float4_;
  HalfGroup weight_;
  float4 sums_[kFloat4s] = {};
};
