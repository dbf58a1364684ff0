// The one exchange that all collective kernels are made of: two ranks swap a unit.
#pragma once

#include "common/peer_links.h"
#include "common/ptx.cuh"

class Link {
 public:
  // Loads the link's counter: construct it early, and that trip to memory costs nothing.
  __device__ __forceinline__ Link(const PeerLinks& links, int cell, int peer)
      : links_(links), cell_(cell), peer_(peer) {
    if (peer != links.rank) last_generation_ = counter();
  }

  // Returns the peer's unit, or NaNs once the channel has failed.
  __device__ __forceinline__ uint4 swap(const uint4& mine) const {
    if (peer_ == links_.rank) return mine;
    const unsigned generation = last_generation_ + 1;
    Packet* const outgoing = links_.outboxes[peer_][cell_].slots[generation % 2];
    store_volatile(outgoing, {mine.x, generation, mine.y, generation});
    store_volatile(outgoing + 2, {mine.z, generation, mine.w, generation});
    counter() = generation;

    const Packet* const incoming = links_.inboxes[peer_][cell_].slots[generation % 2];
    unsigned long long since = 0;
    for (unsigned polls = 1;; ++polls) {
      const uint4 low = load_volatile(incoming), high = load_volatile(incoming + 2);
      if (low.y == generation && low.w == generation && high.y == generation &&
          high.w == generation) {
        return {low.x, low.z, high.x, high.z};
      }
      if (polls % kPollsPerCheck == 0 && gives_up(since)) return {kNans, kNans, kNans, kNans};
    }
  }

 private:
  static constexpr unsigned kPollsPerCheck = 64;
  static constexpr unsigned kNans = 0x7fff7fffu;  // in FP16 and in BF16

  __device__ __forceinline__ unsigned& counter() const {
    return links_.generations[cell_ * kMaxRanks + peer_];
  }

  __device__ __forceinline__ bool gives_up(unsigned long long& since) const {
    const volatile PeerStatus* const own = links_.statuses[links_.rank];
    if (own->missing[0] | own->missing[1] | own->missing[2] | own->missing[3]) return true;
    const unsigned long long now = nanoseconds();
    if (since == 0 || now < since) since = now;  // the driver may set this clock back
    if (now - since < own->patience_ms * 1000000ull) return false;
    // Every rank must know, since the one that hands out tokens may have been served in time.
    for (int rank = 0; rank < links_.ranks; ++rank) {
      static_cast<volatile PeerStatus*>(links_.statuses[rank])->missing[peer_] = 1;
    }
    __threadfence_system();
    return true;
  }

  const PeerLinks& links_;
  int cell_, peer_;
  unsigned last_generation_ = 0;
};
