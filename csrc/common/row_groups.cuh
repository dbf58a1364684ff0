// The decoders of the floating-point formats. Packing put the bits where masks and shifts turn them
// into FP16 pairs, short of a power of two:
//
//   weight = pair(row, i) * group_scale(row) * kUndo * row scale
//          = scaled_pair(row, i) * block scale * kScaledUndo * row scale
//
// scaled_pair does not round. So it leaves out a block scale, which is any FP32 number.
#pragma once

#include "common/decoder.cuh"
#include "common/formats.h"
#include "common/half_pairs.cuh"
#include "common/integers.cuh"
#include "common/ptx.cuh"

// E4M3 values 2 * index and 2 * index + 1 of a packed word, times 2^-8.
__device__ __forceinline__ unsigned decode_e4m3(unsigned word, int index) {
  if (index == 0) return word & 0xbf80bf80u;
  return (word << 1 & 0x80008000u) | (word << 7 & 0x3f803f80u);
}

// E2M1 values 2 * index and 2 * index + 1 of a packed word, times 2^-14.
__device__ __forceinline__ unsigned decode_e2m1(unsigned word, int index) {
  constexpr unsigned kSignAndMagnitude = 0x8e008e00u;
  if (index == 0) return word & kSignAndMagnitude;
  if (index == 1) return word << 3 & kSignAndMagnitude;
  // Sign and magnitude need different shifts; one multiplication makes both.
  if (index == 2) return (word & 0x40384038u) * (2 + 64) & kSignAndMagnitude;
  return (word & 0x20072007u) * (4 + 512) & kSignAndMagnitude;
}

struct Fp16RowGroup {
  static constexpr int kCodeBits = 16, kGemvBlocks = 1, kNormedGemvBlocks = 2;
  static constexpr Scaling kScaling = Scaling::kOperands;
  static constexpr bool kHasGroupScales = false;
  static constexpr float kUndo = 1.0f, kScaledUndo = kUndo;
  HalfGroup rows[kRowGroupSize];

  __device__ __forceinline__ void load(const PackedWeight& weight, int row_group, int group) {
#pragma unroll
    for (int row = 0; row < kRowGroupSize; ++row) {
      rows[row] =
          HalfGroup::load(weight.codes, unit_index(weight, row_group * kRowGroupSize + row, group));
    }
  }
  // One row alone, counted through the whole weight.
  __device__ __forceinline__ void load_as_first(const PackedWeight& weight, int row, int group) {
    rows[0] = HalfGroup::early(weight.codes, unit_index(weight, row, group));
  }
  __device__ __forceinline__ unsigned pair(int row, int i) const { return rows[row].pair(i); }
  __device__ __forceinline__ unsigned scaled_pair(int row, int i) const { return pair(row, i); }
};

struct Fp8RowGroup {
  static constexpr int kCodeBits = 8, kGemvBlocks = 3, kNormedGemvBlocks = 3;
  static constexpr Scaling kScaling = Scaling::kOperands;
  static constexpr bool kHasGroupScales = false;
  static constexpr float kUndo = 1 << 8, kScaledUndo = kUndo;
  uint4 rows[kRowGroupSize];

  __device__ __forceinline__ void load(const PackedWeight& weight, int row_group, int group) {
    const uint4* codes = static_cast<const uint4*>(weight.codes);
#pragma unroll
    for (int row = 0; row < kRowGroupSize; ++row) {
      rows[row] = stream_early(codes + unit_index(weight, row_group * kRowGroupSize + row, group));
    }
  }
  __device__ __forceinline__ void load_as_first(const PackedWeight& weight, int row, int group) {
    rows[0] =
        stream_early(static_cast<const uint4*>(weight.codes) + unit_index(weight, row, group));
  }
  __device__ __forceinline__ unsigned pair(int row, int i) const {
    return decode_e4m3(word_of(rows[row], i / 2), i % 2);
  }
  __device__ __forceinline__ unsigned scaled_pair(int row, int i) const { return pair(row, i); }
};

struct Fp8BlockRowGroup : Fp8RowGroup {
  static constexpr int kNormedGemvBlocks = 2;
  static constexpr Scaling kScaling = Scaling::kSumsByRowGroup;
  static constexpr bool kHasGroupScales = true;
  float block_scale;

  __device__ __forceinline__ void load(const PackedWeight& weight, int row_group, int group) {
    Fp8RowGroup::load(weight, row_group, group);
    load_scale(weight, row_group, group);
  }
  __device__ __forceinline__ void load_as_first(const PackedWeight& weight, int row, int group) {
    Fp8RowGroup::load_as_first(weight, row, group);
    load_scale(weight, row / kRowGroupSize, group);
  }
  __device__ __forceinline__ void load_scale(const PackedWeight& weight, int row_group, int group) {
    block_scale = stream_early(static_cast<const float*>(weight.group_scales) +
                               scale_index(weight, row_group, group));
  }
  __device__ __forceinline__ float group_scale(int) const { return block_scale; }
};

struct Nvfp4RowGroup {
  static constexpr int kCodeBits = 4, kGemvBlocks = 3, kNormedGemvBlocks = 3;
  static constexpr Scaling kScaling = Scaling::kOperands;
  static constexpr bool kHasGroupScales = true;
  static constexpr float kUndo = 1 << (14 + 8), kScaledUndo = 1 << 7;
  uint4 row_pairs[kRowGroupSize / 2];
  unsigned scales;

  __device__ __forceinline__ void load(const PackedWeight& weight, int row_group, int group) {
    const uint4* codes = static_cast<const uint4*>(weight.codes);
    row_pairs[0] = stream_early(codes + unit_index(weight, 2 * row_group, group));
    row_pairs[1] = stream_early(codes + unit_index(weight, 2 * row_group + 1, group));
    scales = stream_early(static_cast<const unsigned*>(weight.group_scales) +
                          unit_index(weight, row_group, group));
  }
  __device__ __forceinline__ unsigned pair(int row, int i) const {
    return decode_e2m1(word_of(row_pairs[row / 2], row % 2 * 2 + i / 4), i % 4);
  }
  __device__ __forceinline__ float group_scale(int row) const {
    const float2 both = to_floats(decode_e4m3(scales, row / 2));
    return row % 2 ? both.y : both.x;
  }
  // Scale x 2^7 is the one power of two at which no scale overflows FP16 and no product rounds.
  __device__ __forceinline__ unsigned scaled_pair(int row, int i) const {
    const __half2 both = __hmul2(as_half2(decode_e4m3(scales, row / 2)), __float2half2_rn(32768));
    const __half2 scale = row % 2 ? __high2half2(both) : __low2half2(both);
    return as_word(__hmul2(as_half2(pair(row, i)), scale));
  }
};

// A group of x for the FP32 cores. Times kUndo and the row scale, a call gives a row's product.
template <class RowGroup>
class Dot {
 public:
  __device__ __forceinline__ explicit Dot(const HalfGroup& x, bool is_live = true) {
#pragma unroll
    for (int i = 0; i < HalfGroup::kPairs; ++i) x_[i] = to_floats(is_live ? x.pair(i) : 0u);
  }

  __device__ __forceinline__ float operator()(const RowGroup& row_group, int row) const {
    float sum = 0.0f;
#pragma unroll
    for (int i = 0; i < HalfGroup::kPairs; ++i) {
      const float2 weights = to_floats(row_group.pair(row, i));
      sum = fmaf(weights.y, x_[i].y, fmaf(weights.x, x_[i].x, sum));
    }
    if constexpr (RowGroup::kHasGroupScales) sum *= row_group.group_scale(row);
    return sum;
  }

 private:
  float2 x_[HalfGroup::kPairs];
};

template <int kBits, bool kIsPlain>
struct Dot<IntegerRowGroup<kBits, kIsPlain>> : IntegerDot<kBits> {
  using IntegerDot<kBits>::IntegerDot;
};

#define CHECK_DECODER(name, RowGroup, code_bits, ...) \
  static_assert(RowGroup::kCodeBits == code_bits);
FOR_EACH_FORMAT(CHECK_DECODER)
#undef CHECK_DECODER
