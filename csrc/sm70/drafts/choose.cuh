// Samples a draft with the Gumbel noise that the target will use for the same position.
//
// Each rank first cuts its logits down to the best of each of 256 interleaved parts. Two of the few
// likely tokens seldom share a part, and so top-k and top-p need only these candidates.
#pragma once

#include "common/units.cuh"
#include "common/warp.h"
#include "sm70/drafts.h"

constexpr float kLargestFp16 = 65504.0f;
constexpr int kCandidateUnits = kDraftCandidates / kUnitValues;

// A logit in the upper 16 bits, and its unit in the lower. The larger logit makes the larger
// number, and of two equal logits the earlier does. All logits count as finite.
struct Candidate {
  __device__ __forceinline__ static unsigned of(float logit, int unit) {
    const unsigned bits = to_bits<Fp16>(fminf(fmaxf(logit, -kLargestFp16), kLargestFp16) + 0.0f);
    return (bits & 0x8000 ? ~bits : bits | 0x8000) << 16 | (0xffff - unit);
  }
  __device__ __forceinline__ static float logit(unsigned candidate) {
    return from_bits<Fp16>((candidate >> 31 ? candidate & 0x7fffffff : ~candidate) >> 16);
  }
  __device__ __forceinline__ static int unit(unsigned candidate) { return ~candidate & 0xffff; }
};

__device__ __forceinline__ void candidates(const DraftCandidatesArgs& args) {
  constexpr int kInFlight = 8, kShares = kCandidateThreads / kCandidateUnits;
  __shared__ __align__(16) unsigned partials[kShares][kDraftCandidates];
  const uint4* const row = static_cast<const uint4*>(args.logits) + blockIdx.x * args.stride;
  float best[kUnitValues];
  int where[kUnitValues] = {};
#pragma unroll
  for (float& logit : best) logit = -kLargestFp16;
#pragma unroll 1
  for (int first = threadIdx.x; first < args.units; first += kInFlight * kCandidateThreads) {
    const auto index = [&](int i) {
      return first + i * kCandidateThreads < args.units ? first + i * kCandidateThreads : first;
    };
    uint4 units[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) units[i] = load_unit(row, index(i));
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
#pragma unroll
      for (int j = 0; j < kUnitValues; ++j) {
        if (const float logit = value_of<Fp16>(units[i], j); logit > best[j]) {
          best[j] = logit, where[j] = index(i);
        }
      }
    }
  }
  const auto own = [&](int j) { return Candidate::of(best[j], where[j]); };
  uint4* const stored = reinterpret_cast<uint4*>(partials) + 2 * threadIdx.x;
  stored[0] = {own(0), own(1), own(2), own(3)};
  stored[1] = {own(4), own(5), own(6), own(7)};
  __syncthreads();
  if (threadIdx.x >= kDraftCandidates) return;
  unsigned winner = 0;
#pragma unroll
  for (const auto& share : partials) winner = max(winner, share[threadIdx.x]);
  args.candidates[size_t(blockIdx.x) * kDraftCandidates + threadIdx.x] = winner;
}

// How one row samples. One that only pads is greedy.
class RowSampling {
 public:
  float temperature = 0.0f, top_p = 1.0f;
  int top_k = kDraftCandidates;

  __device__ __forceinline__ RowSampling(const DraftSampling& all, int row) {
    const long long request = __ldg(all.requests + row);
    if (request < 0 || request >= all.request_count) return;
    temperature = __ldg(all.temperatures + request);
    top_k = __ldg(all.top_k + request), top_p = __ldg(all.top_p + request);
    const long long seed = __ldg(all.seeds + request);
    hash_ = mixed(mixed(mixed(0, seed), seed >> 32), __ldg(all.positions + row));
  }

  // vLLM's, which comes from the MurmurHash3 of the seed, the position and the token.
  __device__ __forceinline__ float noise(int token) const {
    unsigned hash = mixed(hash_, token) ^ 16;
    hash = (hash ^ hash >> 16) * 0x85ebca6bu;
    hash = (hash ^ hash >> 13) * 0xc2b2ae35u;
    const float uniform = fminf(((hash ^ hash >> 16) + 0.5f) * 0x1p-32f, 1.0f - 0x1p-24f);
    return -logf(-log1pf(-uniform));
  }

 private:
  __device__ __forceinline__ static unsigned mixed(unsigned hash, unsigned word) {
    word *= 0xcc9e2d51u;
    hash ^= (word << 15 | word >> 17) * 0x1b873593u;
    return (hash << 13 | hash >> 19) * 5 + 0xe6546b64u;
  }

  unsigned hash_ = 0;
};

template <class Value, class Combine>
__device__ __forceinline__ Value over_warp(Value value, Combine combine) {
#pragma unroll
  for (int mask = kWarpSize / 2; mask > 0; mask /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, mask));
  }
  return value;
}

template <int kThreads = kDraftCandidates, class Value, class Combine>
__device__ __forceinline__ Value over_block(Value value, Combine combine) {
  __shared__ Value partials[kThreads / kWarpSize];
  value = over_warp(value, combine);
  __syncthreads();  // the last call's partials have been read
  if (threadIdx.x % kWarpSize == 0) partials[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  value = partials[0];
#pragma unroll
  for (int i = 1; i < kThreads / kWarpSize; ++i) value = combine(value, partials[i]);
  return value;
}

// Every rank runs this on the same candidates, and gets the same draft.
__device__ __forceinline__ void choose(const ChooseDraftArgs& args) {
  __shared__ float2 others[kDraftCandidates];  // logit and mass
  const auto larger = [](float a, float b) { return fmaxf(a, b); };
  const unsigned* const own =
      args.candidates + size_t(blockIdx.x) * args.ranks * kDraftCandidates + threadIdx.x;
  const RowSampling sampling(args.sampling, blockIdx.x);
  float logit = -2 * kLargestFp16;
  int token = 0;
  for (int rank = 0; rank < args.ranks; ++rank) {
    const unsigned candidate = __ldg(own + rank * kDraftCandidates);
    if (!(Candidate::logit(candidate) > logit)) continue;
    logit = Candidate::logit(candidate);
    token = rank * args.rank_tokens + Candidate::unit(candidate) * kUnitValues +
            threadIdx.x % kUnitValues;
  }

  float score = logit;
  if (sampling.temperature > 0.0f) {
    score = (logit - over_block(logit, larger)) / sampling.temperature;
    const float mass = expf(score);
    others[threadIdx.x] = {logit, mass};
    __syncthreads();
    int better = 0;
    float better_mass = 0.0f;
#pragma unroll 8
    for (const float2& other : others) {
      if (other.x > logit) ++better, better_mass += other.y;
    }
    const bool is_top_k = better < sampling.top_k;
    const float total = over_block(is_top_k ? mass : 0.0f, [](float a, float b) { return a + b; });
    const bool stays = better == 0 || (is_top_k && better_mass < sampling.top_p * total);
    score = stays ? score + sampling.noise(token) : __uint_as_float(0xff800000u);
  }
  const bool wins = score == over_block(score, larger);
  token = over_block(wins ? token : 0x7fffffff, [](int a, int b) { return min(a, b); });
  if (threadIdx.x == 0) args.drafts[blockIdx.x] = token;
}

// For a drafter that chooses among candidates itself: what makes its argmax such a sample.
__device__ __forceinline__ void noise(const DraftNoiseArgs& args) {
  const RowSampling sampling(args.sampling, blockIdx.x);
  for (int column = threadIdx.x; column < args.width; column += kWarpSize) {
    const size_t at = size_t(blockIdx.x) * args.width + column;
    args.noise[at] = sampling.temperature * sampling.noise(__ldg(args.tokens + at));
  }
}
