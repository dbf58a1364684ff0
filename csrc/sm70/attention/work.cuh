// How decode is cut into items of work. A row's cuts follow from its own length alone.
#pragma once

#include "common/ptx.cuh"
#include "sm70/attention.h"

struct Sequence {
  int first_query = 0, queries = 0, length = 0;  // no queries: not decode's

  __device__ __forceinline__ Sequence() {}
  __device__ __forceinline__ Sequence(const DecodeArgs& args, int index) {
    first_query = __ldg(args.starts + index);
    const int end = __ldg(args.starts + index + 1);
    length = min(__ldg(args.lengths + index), args.max_length);
    const bool is_decode = first_query >= 0 && end <= args.tokens &&
                           unsigned(end - first_query) <= unsigned(args.max_queries);
    queries = is_decode ? end - first_query : 0;
  }

  __device__ __forceinline__ int seen_by(int query) const { return length - (queries - 1 - query); }
};

__device__ __forceinline__ unsigned step_count(int length, int step_tokens) {
  return unsigned(max(length, 0) + step_tokens - 1) / step_tokens;
}

// A split costs some three steps on top of its own, which a lone row can spare and a batch cannot.
// So splits have eight steps, or down to two while they are few. The count never falls with length.
__device__ __forceinline__ int split_count(const DecodeArgs& args, int length, int step_tokens) {
  constexpr unsigned kFew = 32;
  const unsigned steps = step_count(length, step_tokens);
  return min(int(min((steps + 1) / 2, max(kFew, steps / 8))), args.max_splits);
}

struct Item {
  int sequence_index;
  Sequence sequence;
  int query, kv_head, tile, split;
};

// False past the last item. Items that read the same bytes are neighbours, and meet in L2.
__device__ __forceinline__ bool find_item(const DecodeArgs& args, int step_tokens, unsigned number,
                                          Item& item) {
  const int lane = threadIdx.x % kWarpSize;
  for (int first = 0; first < args.sequences; first += kWarpSize) {
    const Sequence own = first + lane < args.sequences ? Sequence(args, first + lane) : Sequence();
    const unsigned count =
        own.queries * split_count(args, own.length, step_tokens) * args.cache.kv_heads * args.tiles;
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
    const auto take = [&](unsigned choices) {
      if (choices == 1) return 0u;  // the usual case, and a division is slow
      const unsigned choice = number % choices;
      number /= choices;
      return choice;
    };
    item.tile = take(args.tiles);
    item.query = take(item.sequence.queries);
    item.kv_head = take(args.cache.kv_heads);
    item.split = number;
    return true;
  }
  return false;
}

__device__ __forceinline__ int first_partial(const DecodeArgs& args, int sequence, int query,
                                             int head) {
  const int row = sequence * args.max_queries + query;
  return (row * args.cache.kv_heads * args.group + head) * args.max_splits;
}
