// A draft's candidates from a screen of the head: one sign a weight finds each part's best rows,
// and the head itself scores those. docs/design/speculation.md has the design.
#pragma once

#include "common/reductions.cuh"
#include "common/row_groups.cuh"
#include "sm70/drafts/choose.cuh"

// A block for each direction takes x along it, and one more rounds x to 8 bits for the signs.
__device__ __forceinline__ void project(const ProjectDraftArgs& args) {
  const auto sum = [](float value) {
    return over_block<kProjectThreads>(value, [](float a, float b) { return a + b; });
  };
  const size_t row = blockIdx.y;
  float* const terms = args.terms + row * kScreenTerms;
  float products[kGroupSize];
  const auto multiply = [&](int group) {
    const int at = min(group, args.groups - 1);
    const HalfGroup x = HalfGroup::load(args.x, row * args.groups + at);
    const HalfGroup factors = HalfGroup::load(args.directions, blockIdx.x * args.groups + at);
#pragma unroll
    for (int i = 0; i < HalfGroup::kPairs; ++i) {
      const float2 a = to_floats(group == at ? x.pair(i) : 0u), b = to_floats(factors.pair(i));
      products[2 * i] = a.x * b.x, products[2 * i + 1] = a.y * b.y;
    }
  };

  float total = 0.0f, largest = 0.0f;
#pragma unroll 1
  for (int group = threadIdx.x; group < args.groups; group += kProjectThreads) {
    multiply(group);
#pragma unroll
    for (const float product : products) total += product, largest = fmaxf(largest, fabsf(product));
  }
  if (blockIdx.x < kScreenDirections) {
    total = sum(total);
    if (threadIdx.x == 0) terms[blockIdx.x] = total;
    return;
  }

  if (threadIdx.x < kDraftCandidates) {
    args.candidates[row * kDraftCandidates + threadIdx.x] = Candidate::of(-kLargestFp16, 0);
  }
  largest = over_block<kProjectThreads>(largest, [](float a, float b) { return fmaxf(a, b); });
  const float steps = 127.0f / fmaxf(largest, 1e-20f);
  const int padded_groups = args.units * (kUnitSigns / kGroupSize);
  int sum_of_codes = 0;
#pragma unroll 1
  for (int group = threadIdx.x; group < padded_groups; group += kProjectThreads) {
    multiply(group);
    unsigned words[kGroupSize / 4] = {};
#pragma unroll
    for (int i = 0; i < kGroupSize; ++i) {
      const int code = __float2int_rn(products[i] * steps);
      words[i / 4] |= (code & 0xffu) << i % 4 * 8, sum_of_codes += code;
    }
    static_cast<uint4*>(args.codes)[row * padded_groups + group] = {words[0], words[1], words[2],
                                                                    words[3]};
  }
  total = sum(sum_of_codes);
  if (threadIdx.x == 0) terms[kScreenStep] = 1.0f / steps, terms[kScreenSum] = total;
}

// The sum of the codes whose sign is positive. Bit 8 * byte + i of a word goes with that byte of
// the codes' word i, so a mask leaves four signs for one dp4a. Sum i holds 2^i times its share.
class SignDot {
 public:
  __device__ __forceinline__ void add(const uint4& signs, const uint4* codes) {
#pragma unroll
    for (int at = 0; at < kUnitSigns / kGroupSize; ++at) {
      const unsigned word = word_of(signs, at / 2) >> at % 2 * 4;
      const uint4 four = codes[at];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sums_[i] = __dp4a(int(word & 0x01010101u << i), int(word_of(four, i)), sums_[i]);
      }
    }
  }
  __device__ __forceinline__ int total() const {
    return sums_[0] + (sums_[1] >> 1) + (sums_[2] >> 2) + (sums_[3] >> 3);
  }

 private:
  int sums_[4] = {};
};

// A thread's share of one row's product, short of kUndo and the row scale.
template <class RowGroup>
__device__ __forceinline__ float share_of_row(const PackedWeight& head, const HalfGroup* x, int row,
                                              int thread) {
  constexpr bool kIsInteger = RowGroup::kScaling == Scaling::kSumsByRow;
  constexpr bool kLoadsOneRow = RowGroup::kCodeBits >= 8 && !kIsInteger;
  constexpr int kInFlight = kIsInteger ? 1 : 3;
  float sum = 0.0f;
#pragma unroll 1
  for (int first = thread; first < head.groups; first += kInFlight * kScreenRows) {
    const auto group = [&](int i) { return min(first + i * kScreenRows, head.groups - 1); };
    RowGroup weights[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if constexpr (kLoadsOneRow) {
        weights[i].load_as_first(head, row, group(i));
      } else {
        weights[i].load(head, row / kRowGroupSize, group(i));
      }
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const Dot<RowGroup> dot(HalfGroup::load(x, group(i)), first + i * kScreenRows < head.groups);
#pragma unroll
      for (int own = 0; own < (kLoadsOneRow ? 1 : kRowGroupSize); ++own) {
        // As a branch, this would become an index, and the weights would move to the stack.
        sum = fmaf(dot(weights[i], own), kLoadsOneRow || own == row % kRowGroupSize, sum);
      }
    }
  }
  return sum;
}

// A block takes one part for one x. Each team has a thread for each of the part's rows: it takes a
// share of their signs, and then scores one of the best rows.
template <class RowGroup>
__device__ __forceinline__ void screen(const ScreenDraftArgs& args) {
  constexpr int kInFlight = 5, kUnitCodes = kUnitSigns / sizeof(uint4);
  constexpr int kOwnDirections = kScreenDirections / kScreenTeams;
  constexpr int kTeamWarps = kScreenRows / kWarpSize;
  extern __shared__ __align__(16) uint4 staged_codes[];
  __shared__ float shares[kScreenTeams][kScreenRows], warp_sums[kScreenTeams * kTeamWarps];
  const unsigned own = threadIdx.x % kScreenRows, team = threadIdx.x / kScreenRows;
  const unsigned lane = threadIdx.x % kWarpSize, part = blockIdx.y;
  const auto token_of = [&](int in_part) { return int(in_part * gridDim.y + part); };

  const size_t row = blockIdx.x;
  const float* const terms = args.terms + row * kScreenTerms;
  const int codes = args.units * kUnitCodes, place = part * kScreenRows + own;
  const float scale = __ldg(args.scales + place) * __ldg(terms + kScreenStep);
  float score = team == 0 ? -scale * __ldg(terms + kScreenSum) : 0.0f;
  const HalfGroup corrections = HalfGroup::load(args.corrections, place * kScreenTeams + team);
  static_assert(kOwnDirections == kGroupSize);
  for (int at = threadIdx.x; at < codes; at += kScreenThreads) {
    staged_codes[at] = __ldg(static_cast<const uint4*>(args.codes) + row * codes + at);
  }
#pragma unroll
  for (int i = 0; i < HalfGroup::kPairs; ++i) {
    const float2 along = __ldg(reinterpret_cast<const float2*>(terms + team * kOwnDirections) + i);
    const float2 correction = to_floats(corrections.pair(i));
    score = fmaf(correction.y, along.y, fmaf(correction.x, along.x, score));
  }
  __syncthreads();

  const uint4* const signs =
      static_cast<const uint4*>(args.signs) + size_t(part) * args.units * kScreenRows + own;
  SignDot dot;
#pragma unroll 1
  for (int first = team; first < args.units; first += kInFlight * kScreenTeams) {
    const auto unit = [&](int i) { return min(first + i * kScreenTeams, args.units - 1); };
    uint4 units[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      units[i] = {};
      if (unit(i) == first + i * kScreenTeams)
        units[i] = stream_early(signs + unit(i) * kScreenRows);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) dot.add(units[i], staged_codes + unit(i) * kUnitCodes);
  }
  shares[team][own] = fmaf(2 * scale, dot.total(), score);
  __syncthreads();

  // Each warp finds its team's row for itself: the best, or the best of those below that.
  static_assert(kScreenTeams == 2);
  unsigned best = ~0u;
  for (int turn = 0; turn <= team; ++turn) {
    const unsigned taken = best;
    best = 0;
#pragma unroll
    for (int at = lane; at < kScreenRows; at += kWarpSize) {
      const unsigned ranked = Candidate::of(shares[0][at] + shares[1][at], at);
      if (token_of(at) < args.tokens && ranked < taken) best = max(best, ranked);
    }
    best = over_warp(best, [](unsigned a, unsigned b) { return max(a, b); });
  }
  const int token = best ? token_of(Candidate::unit(best)) : 0;
  const float row_scale = stream_early(args.head.row_scales + token);
  const HalfGroup* const x = static_cast<const HalfGroup*>(args.x) + row * args.head.groups;
  leave_warp_sum(warp_sums, share_of_row<RowGroup>(args.head, x, token, own));
  __syncthreads();
  if (own > 0 || !best) return;
  float logit = 0.0f;
#pragma unroll
  for (int warp = 0; warp < kTeamWarps; ++warp) logit += warp_sums[team * kTeamWarps + warp];
  atomicMax(args.candidates + row * kDraftCandidates + token % kDraftCandidates,
            Candidate::of(logit * (row_scale * RowGroup::kUndo), token / kUnitValues));
}
