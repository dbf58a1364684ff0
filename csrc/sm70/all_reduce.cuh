// total = round(sum of the ranks' x, in rank order), alone or with the stream's norm behind it.
//
// Each warp is a block, so that a token spreads over SMs. A thread sends its 16 values to every
// peer, and then waits for all of theirs at once. On two NVLink pairs it sums with its mate first,
// and sends only that sum over the slow link.
#include "common/peer_links.cuh"
#include "common/stream_norm.cuh"
#include "sm70/all_reduce.h"

using WarpLink = WovenLink<kWarpSize>;

struct PeerGroup {
  WarpLink low, high;

  __device__ __forceinline__ PeerGroup(const PeerLinks& links, int peer)
      : low(links, first_cell(), peer), high(links, first_cell() + kWarpSize, peer) {}

  __device__ __forceinline__ static int first_cell() {
    return (blockIdx.y * gridDim.x + blockIdx.x) * 2 * kWarpSize + threadIdx.x;
  }
};

__device__ __forceinline__ HalfGroup sum_over_ranks(const PeerLinks& links, const HalfGroup& own) {
  // With fewer ranks the last peer is polled again: a branch would make each poll wait in turn.
  constexpr int kPeers = kMaxRanks - 1;
  const auto peer = [&](int i) {
    const int other = min(i, links.ranks - 2);
    return other + (other >= links.rank);
  };
  const PeerGroup peers[kPeers] = {{links, peer(0)}, {links, peer(1)}, {links, peer(2)}};
#pragma unroll
  for (int i = 0; i < kPeers; ++i) {
    if (i + 1 >= links.ranks) break;
    peers[i].low.send(own.low);
    peers[i].high.send(own.high);
  }

  HalfGroup theirs[kPeers];
  unsigned long long since = 0;
#pragma unroll 1
  for (unsigned polls = 1;; ++polls) {
    int missing = -1;
#pragma unroll
    for (int i = 0; i < kPeers; ++i) {
      const bool has_low = peers[i].low.poll(theirs[i].low);
      const bool has_high = peers[i].high.poll(theirs[i].high);
      missing = has_low & has_high ? missing : i;
    }
    if (missing < 0) break;
    if (gives_up(links, peer(missing), polls, since)) return {nans(), nans()};
  }

  const auto total = [&](int pair) {
    const auto of_rank = [&](int rank) {
      const unsigned before = theirs[min(rank, kPeers - 1)].pair(pair);
      const unsigned after = theirs[max(rank - 1, 0)].pair(pair);
      const unsigned sent = rank == links.rank  ? own.pair(pair)
                            : rank < links.rank ? before
                                                : after;
      // Adding -0 changes no bit, and a lone warp would stall on each branch round the addition.
      return to_floats(rank < 2 || rank < links.ranks ? sent : 0x80008000u);
    };
    float2 sum = of_rank(0);
#pragma unroll
    for (int rank = 1; rank < kMaxRanks; ++rank) {
      sum = {sum.x + of_rank(rank).x, sum.y + of_rank(rank).y};
    }
    return Fp16::narrow(sum.x, sum.y);
  };
  return {{total(0), total(1), total(2), total(3)}, {total(4), total(5), total(6), total(7)}};
}

// Both ends get the same bits, since a sum of two has no order.
__device__ __forceinline__ HalfGroup sum_with(const PeerLinks& links, int peer,
                                              const PeerGroup& link, const HalfGroup& own,
                                              int hops) {
  link.low.send(own.low);
  link.high.send(own.high);
  HalfGroup theirs;
  unsigned long long since = 0;
#pragma unroll 1
  for (unsigned polls = 1; !(link.low.poll(theirs.low) & link.high.poll(theirs.high)); ++polls) {
    if (gives_up(links, peer, polls, since, hops)) return {nans(), nans()};
  }
  const auto total = [&](int pair) {
    const float2 a = to_floats(own.pair(pair)), b = to_floats(theirs.pair(pair));
    return Fp16::narrow(a.x + b.x, a.y + b.y);
  };
  return {{total(0), total(1), total(2), total(3)}, {total(4), total(5), total(6), total(7)}};
}

__device__ __forceinline__ HalfGroup sum_over_pairs(const AllReduceArgs& args,
                                                    const HalfGroup& own) {
  const PeerGroup near(args.links, args.mate), far(args.links, args.counterpart);
  const HalfGroup of_pair = sum_with(args.links, args.mate, near, own, 1);
  return sum_with(args.links, args.counterpart, far, of_pair, 2);
}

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
#pragma unroll 1
  for (int token = blockIdx.y; token < args.tokens; token += gridDim.y) {
    const size_t at = size_t(token) * args.groups + group;
    const auto total = [&] {
      if constexpr (kPairs) {
        return live ? sum_over_pairs(args, HalfGroup::load(args.x, at)) : HalfGroup{};
      } else {
        return live ? sum_over_ranks(args.links, HalfGroup::load(args.x, at)) : HalfGroup{};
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
