// How a batch is cut into items of work: a tile of rows of one KV head, over a split of the
// context.
#pragma once

#include "common/ptx.cuh"
#include "sm70/attention.h"

struct Sequence {
  int first_query = 0, queries = 0, length = 0;  // no queries: not this launch's
  int first_place = 0;                           // of the first query's own token

  __device__ __forceinline__ Sequence() {}
  __device__ __forceinline__ Sequence(const DecodeArgs& args, int index) {
    if (!args.starts) {
      queries = args.tokens, length = args.max_length, first_place = args.first_place;
      return;
    }
    first_query = __ldg(args.starts + index);
    const int end = __ldg(args.starts + index + 1);
    length = min(__ldg(args.lengths + index), args.max_length);
    const bool is_decode = first_query >= 0 && end <= args.tokens &&
                           unsigned(end - first_query) <= unsigned(args.max_queries);
    queries = is_decode ? end - first_query : 0;
    first_place = length - queries;
  }
};

__device__ __forceinline__ unsigned step_count(int length, int step_tokens) {
  return unsigned(max(length, 0) + step_tokens - 1) / step_tokens;
}

__device__ __forceinline__ unsigned table_entry(const DecodeArgs& args, unsigned token) {
  const unsigned team = token / kTeamTokens;
  return args.block_reciprocal ? __umulhi(team, args.block_reciprocal) : team;
}

struct Item {
  int sequence_index;
  Sequence sequence;
  int kv_head, tile, split, splits;
};

// False past the last item. Items that read the same bytes are neighbours, and meet in L2.
template <class Cuts>
__device__ __forceinline__ bool find_item(const DecodeArgs& args, const Cuts& cuts, unsigned number,
                                          Item& item) {
  const int lane = threadIdx.x % kWarpSize;
  for (int first = 0; first < args.sequences; first += kWarpSize) {
    const Sequence own = first + lane < args.sequences ? Sequence(args, first + lane) : Sequence();
    const int splits = cuts.splits(own);
    const unsigned count = cuts.tiles(own) * args.cache.kv_heads * splits;
    unsigned end = count;
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const unsigned before = __shfl_up_sync(kAllLanes, end, distance);
      if (lane >= distance) end += before;
    }
    const int holder = __ffs(__ballot_sync(kAllLanes, number < end)) - 1;
    if (holder < 0) {
      number -= __shfl_sync(kAllLanes, end, kWarpSize - 1);
      continue;
    }
    number -= __shfl_sync(kAllLanes, end - count, holder);
    item.sequence_index = first + holder;
    item.sequence.first_query = __shfl_sync(kAllLanes, own.first_query, holder);
    item.sequence.queries = __shfl_sync(kAllLanes, own.queries, holder);
    item.sequence.length = __shfl_sync(kAllLanes, own.length, holder);
    item.sequence.first_place = __shfl_sync(kAllLanes, own.first_place, holder);
    item.splits = __shfl_sync(kAllLanes, splits, holder);
    if (number == 0 && threadIdx.x == 0) args.split_counts[item.sequence_index] = item.splits;
    const auto take = [&](unsigned choices) {
      if (choices == 1) return 0u;  // the usual case, and a division is slow
      const unsigned choice = number % choices;
      number /= choices;
      return choice;
    };
    item.tile = take(cuts.tiles(item.sequence));
    item.kv_head = take(args.cache.kv_heads);
    item.split = number;
    return true;
  }
  return false;
}

// The grid only sets which block takes which item, so a ragged batch still fills the card.
template <class Cuts, class Attend>
__device__ __forceinline__ void for_each_item(const DecodeArgs& args, const Cuts& cuts,
                                              Attend attend) {
  Item item;
  for (unsigned number = blockIdx.x; find_item(args, cuts, number, item); number += gridDim.x) {
    attend(item);
  }
}

__device__ __forceinline__ int first_partial(const DecodeArgs& args, int sequence, int query,
                                             int head) {
  const int row = sequence * args.max_queries + query;
  return (row * args.cache.kv_heads * args.group + head) * args.max_splits;
}
