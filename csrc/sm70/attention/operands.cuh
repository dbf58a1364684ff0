// A step's keys and values, from their pages to the tensor cores' operands.
#pragma once

#include "sm70/attention/cache.cuh"
#include "sm70/attention/tiles.cuh"
#include "sm70/attention/work.cuh"

// The keys that some queries of a sequence see.
struct Visible {
  int first, end;

  __device__ __forceinline__ Visible(const DecodeArgs& args, const Sequence& sequence,
                                     int first_query, int last_query)
      : first(max(sequence.first_place + first_query - args.behind, 0)),
        end(min(sequence.first_place + last_query + args.ahead + 1, sequence.length)) {}
};

// Where a step's keys lie. A warp's 16 are in one page, and lane i holds the address of warp i's.
// A key that no row sees may be NaN, so one that is seen is read in its place, at a weight of zero.
template <class Cache, int kHeadSize>
struct StepAddress {
  static constexpr int kWarps = kHeadSize / kWarpSize;
  const DecodeArgs& args;
  const Visible& visible;
  int step;

  __device__ __forceinline__ int first_key(int warp) const {
    const int key = (step * kWarps + warp) * kWarpKeys;
    return max(min(key, visible.end - 1), visible.first) & -kWarpKeys;
  }
  __device__ __forceinline__ unsigned entry() const {
    return table_entry(args, first_key(threadIdx.x % kWarps));
  }
  __device__ __forceinline__ long long own_bytes(int block, int kv_head) const {
    const PagedCache& cache = args.cache;
    const unsigned row = first_key(threadIdx.x % kWarps) - entry() * cache.block_size;
    return sizeof(typename Cache::Value) * (valid_block(cache, block) * cache.block_stride +
                                            (row * cache.kv_heads + kv_head) * kHeadSize);
  }
  __device__ __forceinline__ const char* of(const char* keys, int warp, int key) const {
    const unsigned row_bytes = args.cache.kv_heads * kHeadSize * sizeof(typename Cache::Value);
    return keys + size_t(unsigned(min(key, visible.end - 1 - first_key(warp)))) * row_bytes;
  }
  __device__ __forceinline__ const char* keys_of(long long own_bytes, int warp) const {
    return static_cast<const char*>(args.cache.values) + __shfl_sync(kAllLanes, own_bytes, warp);
  }
};

// A lane's quarter of two keys.
template <class Cache, int kHeadSize>
struct Keys {
  static constexpr int kLoadValues = sizeof(uint4) / sizeof(typename Cache::Value);
  static constexpr int kLoads = kHeadSize / kStepGroups / kLoadValues;
  static constexpr int kUnits = kHeadSize / kStepGroups / kUnitValues, kLoadUnits = kUnits / kLoads;
  uint4 stored[2][kLoads];
  unsigned pairs[2][kUnits * 4];

  // Which of a head's units is the lane's unit number i.
  __device__ __forceinline__ static int unit(int i, unsigned lane) {
    return (i / kLoadUnits * kStepGroups + MmaTile::group(lane)) * kLoadUnits + i % kLoadUnits;
  }

  __device__ __forceinline__ void load(const StepAddress<Cache, kHeadSize>& at, long long bytes) {
    const unsigned warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
    const char* keys = at.keys_of(bytes, warp) + MmaTile::group(lane) * sizeof(uint4);
#pragma unroll
    for (int key = 0; key < 2; ++key) {
      const char* own = at.of(keys, warp, 2 * MmaTile::member(lane) + key);
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        stored[key][i] = stream_early(reinterpret_cast<const uint4*>(own) + i * kStepGroups);
      }
    }
  }

  __device__ __forceinline__ void decode() {
#pragma unroll
    for (int i = 0; i < 2 * kUnits * 4; ++i) {
      const int key = i % 2, pair = i / 2, of_load = kLoadValues / 2;
      pairs[key][pair] = Cache::pair(&stored[key][pair / of_load].x, pair % of_load);
    }
  }

  __device__ __forceinline__ void score(StepMemory<kHeadSize>& memory, int tiles) const {
    const unsigned warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile) {
      ScoreTile scores;
#pragma unroll
      for (int i = 0; i < kUnits; ++i) {
        scores.add(pairs[0] + 4 * i, pairs[1] + 4 * i, memory.queries[tile][i][lane]);
      }
      scores.leave(memory.pieces + warp * kWarpKeys / 4, tile * kTileTokens, lane);
    }
  }
};

// A lane's four columns of a quarter of the step's values.
template <class Cache, int kHeadSize>
struct Values {
  static constexpr int kWarps = kHeadSize / kWarpSize;
  using Four = typename Cache::HalfUnit;
  Four stored[kWarps][4];
  ValuePairs pairs[kWarps];

  __device__ __forceinline__ void load(const StepAddress<Cache, kHeadSize>& at, long long bytes) {
    bytes += at.args.value_offset;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      const char* values = at.keys_of(bytes, warp) + threadIdx.x / 4 * sizeof(Four);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const char* own = at.of(values, warp, ValueTile::key(i, threadIdx.x));
        stored[warp][i] = stream_early(reinterpret_cast<const Four*>(own));
      }
    }
  }

  __device__ __forceinline__ void decode() {
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const unsigned* words = reinterpret_cast<const unsigned*>(&stored[warp][i / 2]);
        pairs[warp][i / 2][i % 2] = Cache::pair(words, i % 2);
      }
      ValueTile::arrange(pairs[warp]);
    }
  }

  __device__ __forceinline__ void add_to(ValueTile (&sums)[kRowTiles],
                                         const StepMemory<kHeadSize>& memory, int tiles) const {
    const unsigned lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int tile = 0; tile < kRowTiles; ++tile) {
      if (tile > 0 && tile >= tiles) break;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int row = tile * kTileTokens + ValueTile::row(i / 4, lane);
        sums[tile].sum(i / 4, i % 4) *= memory.shrinks[row];
      }
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) {
        sums[tile].add(pairs[warp], memory.pieces + warp * kWarpKeys / 4, tile * kTileTokens, lane);
      }
    }
  }
};
