// The sum over the ranks, alone or with the stream's norm behind it. Each warp is a block, so that
// a token spreads over SMs.
#include "common/fused_add_rms_norm.cuh"
#include "common/rank_sum.cuh"
#include "sm70/all_reduce.h"

// The warps of a token swap their sums as ranks swap units, with a lane for each other warp.
class TokenSum {
 public:
  __device__ __forceinline__ explicit TokenSum(const AllReduceArgs& args)
      : args_(args), has_partner_(threadIdx.x < gridDim.x) {
    if (has_partner_) last_generation_ = counter();
  }

  // With the bits of leave_warp_sum() and sum_of_warps() in a block that has the whole token.
  __device__ __forceinline__ float of(float value) const {
    const float of_warp = butterfly_sum<kWarpSize / 2>(value);
    return butterfly_sum<kWarpSize / 2>(has_partner_ ? swap(of_warp) : 0.0f);
  }

 private:
  __device__ __forceinline__ float swap(float mine) const {
    packet(threadIdx.x, blockIdx.x) = 1ull * generation() << 32 | __float_as_uint(mine);
    counter() = generation();
    unsigned long long since = 0;
#pragma unroll 1
    for (unsigned polls = 1;; ++polls) {
      const unsigned long long theirs = packet(blockIdx.x, threadIdx.x);
      if (theirs >> 32 == generation()) return __uint_as_float(unsigned(theirs));
      // The other warp may be waiting for the other pair.
      if (gives_up(args_.links, args_.links.rank, polls, since, 4)) return nanf("");
    }
  }

  __device__ __forceinline__ unsigned generation() const { return last_generation_ + 1; }

  // A rank's counters for itself have no other use.
  __device__ __forceinline__ unsigned& counter() const {
    static_assert(kMaxWarpsOfToken * kWarpSize == kNormMaxThreads);
    static_assert(kTokensInFlight * kMaxWarpsOfToken * kMaxWarpsOfToken <= kAllReduceCells);
    const int cell = (blockIdx.y * kMaxWarpsOfToken + blockIdx.x) * kMaxWarpsOfToken + threadIdx.x;
    return args_.links.generations[cell * kMaxRanks + args_.links.rank];
  }

  __device__ __forceinline__ volatile unsigned long long& packet(int receiver, int sender) const {
    return reinterpret_cast<volatile unsigned long long&>(
        (*args_.warp_mailboxes)[blockIdx.y][receiver][generation() % 2][sender]);
  }

  const AllReduceArgs& args_;
  bool has_partner_;
  unsigned last_generation_ = 0;
};

template <bool kNorms, bool kPairs = false>
__device__ __forceinline__ void all_reduce(const AllReduceArgs& args) {
  const unsigned group = blockIdx.x * kWarpSize + threadIdx.x;
  const bool live = group < args.groups;
  const int cell = sum_cell(blockIdx.y * gridDim.x + blockIdx.x);
#pragma unroll 1
  for (int token = blockIdx.y; token < args.tokens; token += gridDim.y) {
    const size_t at = size_t(token) * args.groups + group;
    const auto total = [&] {
      if constexpr (kPairs) {
        return live ? sum_over_pairs(args.links, args.partners, cell, HalfGroup::load(args.x, at))
                    : HalfGroup{};
      } else {
        return live ? sum_over_ranks(args.links, cell, HalfGroup::load(args.x, at)) : HalfGroup{};
      }
    };
    HalfGroup result;
    if constexpr (kNorms) {
      const TokenSum squares(args);
      NormedGroup normed(args.norm, token, args.groups, group);
      result = normed.scaled_by(squares.of(normed.add(total(), true)));
    } else {
      result = total();
    }
    if (live) static_cast<HalfGroup*>(args.out)[at] = result;
  }
}

extern "C" __global__ __launch_bounds__(kWarpSize, 12) void all_reduce_plain(
    const __grid_constant__ AllReduceArgs args) {
  all_reduce<false>(args);
}

extern "C" __global__ __launch_bounds__(kWarpSize, 12) void all_reduce_normed(
    const __grid_constant__ AllReduceArgs args) {
  all_reduce<true>(args);
}

extern "C" __global__ __launch_bounds__(kWarpSize, 12) void all_reduce_plain_pairs(
    const __grid_constant__ AllReduceArgs args) {
  all_reduce<false, true>(args);
}

extern "C" __global__ __launch_bounds__(kWarpSize, 12) void all_reduce_normed_pairs(
    const __grid_constant__ AllReduceArgs args) {
  all_reduce<true, true>(args);
}
