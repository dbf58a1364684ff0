// A row group of 4-bit or 8-bit integers:
//
//   weight = (code - zero point) * group scale * row scale
//
// A code times a scale would round in FP16, so the scale always multiplies FP32 sums.
#pragma once

#include "common/decoder.cuh"
#include "common/half_pairs.cuh"
#include "common/ptx.cuh"

// kIsPlain is the commonest kind, which has kernels of its own: it is symmetric, K is whole steps
// of the tensor cores, and a step has one scale a row.
template <int kBits, bool kIsPlain = false>
struct IntegerRowGroup {
  static constexpr int kCodeBits = kBits;
  static constexpr Scaling kScaling = Scaling::kSumsByRow;
  static constexpr int kGemvBlocks = kBits == 4 ? 3 : 2, kNormedGemvBlocks = kGemvBlocks;
  static constexpr bool kHasOneScaleAStep = kIsPlain;
  static constexpr float kUndo = 0x1p42f, kScaledUndo = 1.0f;
  static constexpr unsigned kMask = (1 << kBits) - 1;
  static constexpr int kSlots = 16 / kBits;  // pairs in a word

  uint4 units[kBits / 2];
  uint2 scales;                      // FP16, one for each row
  unsigned stored_zeros, symmetric;  // joined at their use, since that waits for the load

  // With the indices under `is_wanted`, ptxas would branch. Loads in a branch share a scoreboard
  // with those of x, so a warp that waits for x would wait for the next step's weights too.
  __device__ __forceinline__ void load(const PackedWeight& weight, int row_group, int group,
                                       bool is_wanted = true) {
    unsigned unit_at[kBits / 2];
#pragma unroll
    for (int i = 0; i < kBits / 2; ++i) {
      unit_at[i] = kept(unit_index(weight, row_group * (kBits / 2) + i, group));
    }
    const unsigned scale_at = kept(scale_index(weight, row_group, group));
    const unsigned zero_at = kIsPlain ? 0 : kept(scale_at & ~weight.symmetric);
    if (!is_wanted) return;
#pragma unroll
    for (int i = 0; i < kBits / 2; ++i) {
      units[i] = stream_early(static_cast<const uint4*>(weight.codes) + unit_at[i]);
    }
    scales = stream_early(static_cast<const uint2*>(weight.group_scales) + scale_at);
    if constexpr (kIsPlain) return;
    symmetric = weight.symmetric;
    if constexpr (kBits == 4) {
      stored_zeros = load_early(static_cast<const unsigned short*>(weight.zeros) + zero_at);
    } else {
      stored_zeros = load_early(static_cast<const unsigned*>(weight.zeros) + zero_at);
    }
  }

  // Row r's from bit r * kBits on.
  __device__ __forceinline__ unsigned zeros() const {
    constexpr unsigned kMiddleCodes = kBits == 4 ? 0x8888 : 0x80808080;
    return kIsPlain ? kMiddleCodes : (stored_zeros & ~symmetric) | (kMiddleCodes & symmetric);
  }

  // The word that holds a row's pair i, in slot i % kSlots.
  __device__ __forceinline__ unsigned word(int row, int i) const {
    const int at = (row * HalfGroup::kPairs + i) / kSlots;
    return word_of(units[at / 4], at % 4);
  }
  __device__ __forceinline__ unsigned zero(int row) const { return zeros() >> row * kBits & kMask; }
  __device__ __forceinline__ unsigned scale_pair(int row) const {
    return row < 2 ? scales.x : scales.y;
  }
  __device__ __forceinline__ float group_scale(int row) const {
    const float2 both = to_floats(scale_pair(row));
    return row % 2 ? both.y : both.x;
  }

  // code - zero point in FP16. Under the exponent of 1024, a mantissa counts in ones.
  __device__ __forceinline__ unsigned scaled_pair(int row, int i) const {
    constexpr unsigned k1024 = 0x64006400, k64 = 0x54005400, kBothHalves = 0x10001;
    const int slot = i % kSlots;
    unsigned codes, zero_points;
    if constexpr (kBits == 8) {
      codes = __byte_perm(word(row, i), k1024, 0x5250 + slot * 0x101);
      zero_points = __byte_perm(zeros(), k1024, 0x5050 + row * 0x101);
    } else {
      // A byte's upper nibble stays where it is: under the exponent of 64, it counts in ones too.
      const int place = slot % 2 * kBits;
      const auto biased = [&](unsigned bits, int from) {
        bits = from < place ? bits << place - from : bits >> from - place;
        return masked_or(bits, kMask * kBothHalves << place, place ? k64 : k1024);
      };
      codes = biased(word(row, i), slot * kBits);
      zero_points = kIsPlain ? (place ? k64 : k1024) | 8 * kBothHalves << place
                             : biased(zeros() * kBothHalves, row * kBits);
    }
    return as_word(__hsub2(as_half2(codes), as_half2(zero_points)));
  }
};

using PlainInt4RowGroup = IntegerRowGroup<4, true>;

// A group of x for the FP32 cores. Masked and left where it is, a code is a subnormal FP32 number,
// which costs an FMA nothing. So x takes the power of two of each code's place, once, and no weight
// is converted. The zero point multiplies the group's sum of x.
template <int kBits>
class IntegerDot {
 public:
  __device__ __forceinline__ explicit IntegerDot(const HalfGroup& x, bool is_live = true) {
#pragma unroll
    for (int k = 0; k < kGroupSize; ++k) {
      const float2 pair = to_floats(is_live ? x.pair(k / 2) : 0u);
      const float value = k % 2 ? pair.y : pair.x;
      lifted_[k] = value * (kLift / (1 << place(k) - shift(k)));
      sum_ = fmaf(value, kLift, sum_);
    }
  }

  // Times kUndo and the row scale, this is a row's product.
  template <class RowGroup>
  __device__ __forceinline__ float operator()(const RowGroup& weights, int row) const {
    float sum = __uint_as_float(weights.zero(row)) * -sum_;
#pragma unroll
    for (int k = 0; k < kGroupSize; ++k) {
      const unsigned mask = RowGroup::kMask << place(k) - shift(k);
      sum = fmaf(__uint_as_float(weights.word(row, k / 2) >> shift(k) & mask), lifted_[k], sum);
    }
    return sum * weights.group_scale(row);
  }

 private:
  // The most at which a sum of 16 FP16 values is finite. The smallest subnormal is 2^-149.
  static constexpr float kLift = 0x1p107f;

  // Of value k in its word. An FP32 number grows evenly with its lowest 24 bits, and no further.
  __device__ static constexpr int place(int k) { return k / 2 * kBits % 16 + k % 2 * 16; }
  __device__ static constexpr int shift(int k) { return place(k) < 24 ? 0 : 24; }

  float lifted_[kGroupSize], sum_ = 0.0f;
};
