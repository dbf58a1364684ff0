// round(sum of the ranks' FP16 values, in rank order).
//
// A thread sends its 16 values to every peer, and then waits for all of theirs at once. On two
// NVLink pairs it sums with its mate first, and sends only that sum over the slow link.
#pragma once

#include "common/peer_links.cuh"
#include "common/units.cuh"
#include "common/warp.h"

using WarpLink = WovenLink<kWarpSize>;

// This lane's first cell, in the launch's warp of that number.
__device__ __forceinline__ int sum_cell(int warp) {
  return warp * 2 * kWarpSize + threadIdx.x % kWarpSize;
}

struct PeerGroup {
  WarpLink low, high;

  __device__ __forceinline__ PeerGroup(const PeerLinks& links, int cell, int peer)
      : low(links, cell, peer), high(links, cell + kWarpSize, peer) {}
};

__device__ __forceinline__ HalfGroup sum_over_ranks(const PeerLinks& links, int cell,
                                                    const HalfGroup& own) {
  // With fewer ranks the last peer is polled again: a branch would make each poll wait in turn.
  constexpr int kPeers = kMaxRanks - 1;
  const auto peer = [&](int i) {
    const int other = min(i, links.ranks - 2);
    return other < links.rank ? other : other + 1;
  };
  const PeerGroup peers[kPeers] = {
      {links, cell, peer(0)}, {links, cell, peer(1)}, {links, cell, peer(2)}};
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

__device__ __forceinline__ HalfGroup sum_over_pairs(const PeerLinks& links,
                                                    const Partners& partners, int cell,
                                                    const HalfGroup& own) {
  const PeerGroup near(links, cell, partners.mate), far(links, cell, partners.counterpart);
  const HalfGroup of_pair = sum_with(links, partners.mate, near, own, 1);
  return sum_with(links, partners.counterpart, far, of_pair, 2);
}
