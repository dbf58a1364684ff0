// total = round(sum of the ranks' x, in rank order), alone or with the stream's norm behind it.
//
// A block takes whole tokens, as the norm needs. A thread sends its 16 values to every peer, and
// then waits for all of theirs at once. On two NVLink pairs it sums with its mate first, and sends
// only that sum over the slow link.
#include "common/peer_links.cuh"
#include "common/stream_norm.cuh"
#include "sm70/all_reduce.h"

using WarpLink = WovenLink<kWarpSize>;

struct PeerGroup {
  WarpLink low, high;

  __device__ __forceinline__ PeerGroup(const PeerLinks& links, int peer)
      : low(links, 2 * blockIdx.x * blockDim.x + threadIdx.x, peer),
        high(links, (2 * blockIdx.x + 1) * blockDim.x + threadIdx.x, peer) {}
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
      return to_floats(rank == links.rank ? own.pair(pair) : rank < links.rank ? before : after);
    };
    float2 sum = of_rank(0);
#pragma unroll
    for (int rank = 1; rank < kMaxRanks; ++rank) {
      if (rank < links.ranks) sum = {sum.x + of_rank(rank).x, sum.y + of_rank(rank).y};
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

template <bool kNorms, bool kPairs = false>
__device__ __forceinline__ void all_reduce(const AllReduceArgs& args) {
  const bool live = threadIdx.x < args.groups;
#pragma unroll 1
  for (int token = blockIdx.x; token < args.tokens; token += gridDim.x) {
    const size_t at = size_t(token) * args.groups + threadIdx.x;
    const auto total = [&] {
      if constexpr (kPairs) {
        return live ? sum_over_pairs(args, HalfGroup::load(args.x, at)) : HalfGroup{};
      } else {
        return live ? sum_over_ranks(args.links, HalfGroup::load(args.x, at)) : HalfGroup{};
      }
    };
    HalfGroup result;
    if constexpr (kNorms) {
      NormedGroup normed(args.norm, token, args.groups);
      result = normed.apply(total(), true);
    } else {
      result = total();
    }
    if (live) static_cast<HalfGroup*>(args.out)[at] = result;
  }
}

extern "C" __global__ __launch_bounds__(kNormMaxThreads, 1) void all_reduce_plain(
    const __grid_constant__ AllReduceArgs args) {
  all_reduce<false>(args);
}

extern "C" __global__ __launch_bounds__(kNormMaxThreads, 1) void all_reduce_normed(
    const __grid_constant__ AllReduceArgs args) {
  all_reduce<true>(args);
}

extern "C" __global__ __launch_bounds__(kNormMaxThreads, 1) void all_reduce_plain_pairs(
    const __grid_constant__ AllReduceArgs args) {
  all_reduce<false, true>(args);
}

extern "C" __global__ __launch_bounds__(kNormMaxThreads, 1) void all_reduce_normed_pairs(
    const __grid_constant__ AllReduceArgs args) {
  all_reduce<true, true>(args);
}
