// The norm and RoPE of one head. A warp takes it, and a lane eight values.
#pragma once

#include "common/reductions.cuh"
#include "common/units.cuh"
#include "sm70/rotary.h"

__device__ __forceinline__ unsigned position_of(const Rope& rope, size_t token, int axis) {
  return __ldg(rope.positions + axis * rope.axis_stride + token);
}

class HeadNorm {
 public:
  __device__ __forceinline__ HeadNorm(const void* weights, int lane, int size, float eps)
      : size_(size), eps_(eps) {
    if (lane < size / kUnitValues) weights_ = load_unit(weights, lane);
  }

  __device__ __forceinline__ uint4 apply(const uint4& x, float zero_or_nan = 0.0f) const {
    const float squares = butterfly_sum<kWarpSize / 2>(add_dot<Fp16>(zero_or_nan, x, x));
    const float inverse_rms = rsqrt_approx(divide_full(squares, size_) + eps_);
    return make_unit<Fp16>([&](int i) {
      const float scaled = value_of<Fp16>(x, i) * inverse_rms;
      return fmaf(scaled, value_of<Fp16>(weights_, i), scaled);
    });
  }

 private:
  int size_;
  float eps_;
  uint4 weights_ = {};
};

// Value i turns with value i + frequencies, and those after 2 * frequencies stay.
class Rotation {
 public:
  template <class Position>
  __device__ __forceinline__ Rotation(const Rope& rope, int lane, Position position_on)
      : lane_(lane), half_(rope.frequencies / kUnitValues) {
    if (lane_ >= 2 * half_) return;
    const int unit = lane_ < half_ ? lane_ : lane_ - half_;
    const uint2 axes = __ldg(reinterpret_cast<const uint2*>(rope.axes) + unit);
    unsigned positions[3];
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) positions[axis] = position_on(axis);
#pragma unroll
    for (int i = 0; i < kUnitValues; ++i) {
      const unsigned axis = (i < 4 ? axes.x : axes.y) >> i % 4 * 8 & 0xff;
      const unsigned position = axis == 0 ? positions[0] : axis == 1 ? positions[1] : positions[2];
      const Bits16* cosine =
          static_cast<const Bits16*>(rope.table) + unit * kUnitValues + i +
          size_t(min(position, unsigned(rope.table_rows - 1))) * (2 * rope.frequencies);
      cosines_[i] = __ldg(cosine);
      sines_[i] = __ldg(cosine + rope.frequencies);
    }
  }

  __device__ __forceinline__ uint4 apply(const uint4& x) const {
    const bool is_first = lane_ < half_;
    const int partner = is_first ? lane_ + half_ : lane_ - half_;
    const uint4 other = {__shfl_sync(kAllLanes, x.x, partner), __shfl_sync(kAllLanes, x.y, partner),
                         __shfl_sync(kAllLanes, x.z, partner),
                         __shfl_sync(kAllLanes, x.w, partner)};
    if (lane_ >= 2 * half_) return x;
    return make_unit<Fp16>([&](int i) {
      const float turned = value_of<Fp16>(other, i) * from_bits<Fp16>(sines_[i]);
      return fmaf(value_of<Fp16>(x, i), from_bits<Fp16>(cosines_[i]), is_first ? -turned : turned);
    });
  }

 private:
  int lane_, half_;
  Bits16 cosines_[kUnitValues] = {}, sines_[kUnitValues] = {};
};
