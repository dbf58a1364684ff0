// One token of the gated delta rule for one row of a head's state, which eight lanes share.
// Prefill, decode, the verification of drafts and their replay all inline this.
#pragma once

#include "common/activations.cuh"
#include "common/reductions.cuh"
#include "sm70/gdn/sequence.cuh"

// A lane has float4s lane, lane + 8 and so on, so that each load of the eight is one line.
constexpr int kLaneFloat4s = kGdnKeySize / kGdnRowLanes / 4;
using StagedVector = float4[kLaneFloat4s][kGdnRowLanes];

// A lane's share of a convolved query or key.
struct StoredVector {
  float4 float4s[kLaneFloat4s];

  __device__ __forceinline__ static StoredVector load(const void* vector, int lane) {
    const float4* own = static_cast<const float4*>(vector) + lane;
    return {{own[0], own[kGdnRowLanes], own[2 * kGdnRowLanes], own[3 * kGdnRowLanes]}};
  }

  __device__ __forceinline__ void stage_normalized(StagedVector& staged, bool is_query,
                                                   int lane) const {
    float squares = 0.0f;
#pragma unroll
    for (const float4& v : float4s) {
      squares = fmaf(v.w, v.w, fmaf(v.z, v.z, fmaf(v.y, v.y, fmaf(v.x, v.x, squares))));
    }
    constexpr float kQueryGain = 0.0883883476f;  // 1 / sqrt(kGdnKeySize)
    const float scale = (is_query ? kQueryGain : 1.0f) *
                        rsqrt_approx(butterfly_sum<kGdnRowLanes / 2>(squares) + 1e-6f);
#pragma unroll
    for (int i = 0; i < kLaneFloat4s; ++i) {
      const float4 v = float4s[i];
      staged[i][lane] = {v.x * scale, v.y * scale, v.z * scale, v.w * scale};
    }
  }
};

// A token's b and a for one head, on their way from memory.
struct StoredGates {
  Bits16 b, a, bias;
  float log_rate;

  __device__ __forceinline__ static StoredGates load(const GdnArgs& args, size_t token, int head) {
    return {load_at<Bits16>(args.b, token, head), load_at<Bits16>(args.a, token, head),
            __ldg(static_cast<const Bits16*>(args.decay_biases) + head),
            __ldg(args.log_rates + head)};
  }

  // The state's decay, and the rate at which it learns.
  __device__ __forceinline__ float2 open() const {
    const float x = from_bits<Fp16>(a) + from_bits<Fp16>(bias);
    const float softplus = x > 20.0f ? x : log1pf(expf(x));
    return {expf(-expf(log_rate) * softplus), sigmoid(from_bits<Fp16>(b))};
  }
};

struct LaneVector {
  float4 float4s[kLaneFloat4s];

  __device__ __forceinline__ static LaneVector load(const StagedVector& staged, int lane) {
    return {{staged[0][lane], staged[1][lane], staged[2][lane], staged[3][lane]}};
  }

  __device__ __forceinline__ float dot(const LaneVector& other) const {
    float4 sum = {};
#pragma unroll
    for (int i = 0; i < kLaneFloat4s; ++i) {
      const float4 a = float4s[i], b = other.float4s[i];
      sum = {fmaf(a.x, b.x, sum.x), fmaf(a.y, b.y, sum.y), fmaf(a.z, b.z, sum.z),
             fmaf(a.w, b.w, sum.w)};
    }
    return (sum.x + sum.y) + (sum.z + sum.w);
  }
};

__device__ __forceinline__ float4 widen_four(const float4& values) { return values; }
__device__ __forceinline__ float4 widen_four(const uint2& halves) {
  const float2 low = to_floats(halves.x), high = to_floats(halves.y);
  return {low.x, low.y, high.x, high.y};
}
__device__ __forceinline__ void narrow_four(float4& stored, const float4& v) { stored = v; }
__device__ __forceinline__ void narrow_four(uint2& stored, const float4& v) {
  stored = {Fp16::narrow(v.x, v.y), Fp16::narrow(v.z, v.w)};
}

// `Stored` is four values in the cache: float4, or uint2 for FP16.
template <class Stored>
struct StateRow : LaneVector {
  // `row` counts through all the heads. It starts as zeros.
  __device__ __forceinline__ StateRow(void* states, long long stride, int row, int lane)
      : LaneVector{},
        first_(static_cast<Stored*>(states) + (row * (kGdnKeySize / 4) + lane)),
        stride_(size_t(stride) / 4) {}

  __device__ __forceinline__ StateRow(const GdnCache& cache, const GdnSequence& sequence, int row,
                                      int lane)
      : StateRow(cache.states, cache.state_stride, row, lane) {
    if (!sequence.is_fresh) load(sequence.slot);
  }

  __device__ __forceinline__ void load(size_t slot) {
#pragma unroll
    for (int i = 0; i < kLaneFloat4s; ++i) float4s[i] = widen_four(in_slot(slot)[i * kGdnRowLanes]);
  }

  __device__ __forceinline__ void advance(const LaneVector& key, float value, float2 gates) {
    const float decay = gates.x, recalled = decay * butterfly_sum<kGdnRowLanes / 2>(dot(key));
    const float surprise = (value - recalled) * gates.y;
#pragma unroll
    for (int i = 0; i < kLaneFloat4s; ++i) {
      const float4 k = key.float4s[i], old = float4s[i];
      float4s[i] = {fmaf(surprise, k.x, decay * old.x), fmaf(surprise, k.y, decay * old.y),
                    fmaf(surprise, k.z, decay * old.z), fmaf(surprise, k.w, decay * old.w)};
    }
  }

  // A next draft goes on from what would have been stored, as a next step does.
  __device__ __forceinline__ void round() {
#pragma unroll
    for (float4& four : float4s) {
      Stored stored;
      narrow_four(stored, four);
      four = widen_four(stored);
    }
  }

  __device__ __forceinline__ void store(size_t slot) const {
#pragma unroll
    for (int i = 0; i < kLaneFloat4s; ++i) {
      Stored stored;
      narrow_four(stored, float4s[i]);
      in_slot(slot)[i * kGdnRowLanes] = stored;
    }
  }

 private:
  __device__ __forceinline__ Stored* in_slot(size_t slot) const { return first_ + slot * stride_; }

  Stored* first_;
  size_t stride_;
};

// A row's readout from its lanes' parts, neighbours first.
__device__ __forceinline__ float sum_of_lanes(const float (&parts)[kGdnRowLanes]) {
  const float4 a = reinterpret_cast<const float4*>(parts)[0];
  const float4 b = reinterpret_cast<const float4*>(parts)[1];
  return ((a.x + a.y) + (a.z + a.w)) + ((b.x + b.y) + (b.z + b.w));
}
