// Up to 48 rows that share a KV head, over one split of their context, on the tensor cores.
// docs/design/attention.md has the design.
//
// A step has three parts, with barriers between them. Each warp scores 16 keys; threads turn their
// own row's scores into weights; each warp sums 32 columns of all the step's values. K and V load
// straight into operands, and each is in flight while the other is multiplied.
#pragma once

#include "sm70/attention/cache.cuh"
#include "sm70/attention/tiles.cuh"
#include "sm70/attention/weights.cuh"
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

// A thread's part in its row's softmax. Nothing of another row enters, so nor does the batch.
template <int kHeadSize>
struct RowSoftmax {
  static constexpr int kPieces = 8, kLanes = kStepKeys<kHeadSize> / 4 / kPieces;
  float top = kLowestBase, total = 0.0f;

  __device__ __forceinline__ static int row() { return threadIdx.x / kLanes; }
  // Whole warps, for the shuffles.
  __device__ __forceinline__ static bool has_work(int tiles) {
    return threadIdx.x / kWarpSize * kWarpSize < tiles * kTileTokens * kLanes && row() < kBlockRows;
  }

  __device__ __forceinline__ void weigh(StepMemory<kHeadSize>& memory, int first, int end,
                                        float scale) {
    const int lane = threadIdx.x % kLanes;
    const auto piece = [&](int i) -> uint4& { return memory.pieces[i * kLanes + lane][row()]; };
    const auto scores = [&](int i) -> float4& { return reinterpret_cast<float4&>(piece(i)); };
    if (first > 0 || end < kStepKeys<kHeadSize>) {
#pragma unroll 1
      for (int i = 0; i < kPieces; ++i) {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const int key = (i * kLanes + lane) * 4 + j;
          if (key < first || key >= end) (&scores(i).x)[j] = kNoScore;
        }
      }
    }
    const float before = top;
#pragma unroll
    for (int i = 0; i < kPieces; ++i) top = fmaxf(top, largest(scores(i)));
#pragma unroll
    for (int mask = 1; mask < kLanes; mask *= 2) {
      top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, mask));
    }
    const float shrink = exp2_flushing((before - top) * scale);
    if (lane == 0) memory.shrinks[row()] = shrink;
    total *= shrink;
#pragma unroll 4
    for (int i = 0; i < kPieces; ++i) {
      const float4 exact = weights_of(scores(i), top, scale);
      total += (exact.x + exact.y) + (exact.z + exact.w);
      const unsigned low = Fp16::narrow(exact.x, exact.y), high = Fp16::narrow(exact.z, exact.w);
      piece(i) = {low, high, Fp16::narrow(exact.x - to_floats(low).x, exact.y - to_floats(low).y),
                  Fp16::narrow(exact.z - to_floats(high).x, exact.w - to_floats(high).y)};
    }
  }
};

// The block's rows: query by query, the heads of one KV head.
struct BlockRows {
  const DecodeArgs& args;
  const Item& item;
  int most;

  __device__ __forceinline__ int count() const {
    return min(most, item.sequence.queries * args.group - item.tile * most);
  }
  // Past the last row, it is that one again.
  __device__ __forceinline__ unsigned number(int row) const {
    return item.tile * most + min(row, count() - 1);
  }
  __device__ __forceinline__ int query(int row) const {
    return args.group_reciprocal ? __umulhi(number(row), args.group_reciprocal) : number(row);
  }
  __device__ __forceinline__ int head(int row) const {
    return number(row) + (item.kv_head - query(row)) * args.group;
  }
  __device__ __forceinline__ int partial(int row) const {
    return first_partial(args, item.sequence_index, query(row), head(row)) + item.split;
  }
};

template <class Cache, int kHeadSize>
__device__ __forceinline__ void attend_queries(const DecodeArgs& args, const Item& item,
                                               int block_rows) {
  extern __shared__ uint4 step_memory[];
  auto& memory = reinterpret_cast<StepMemory<kHeadSize>&>(step_memory);
  using Address = StepAddress<Cache, kHeadSize>;
  using Softmax = RowSoftmax<kHeadSize>;
  constexpr int kKeys = kStepKeys<kHeadSize>;
  const unsigned warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const BlockRows rows{args, item, block_rows};
  const int tiles = (rows.count() + kTileTokens - 1) / kTileTokens;
  Visible visible(args, item.sequence, rows.query(0), rows.query(kBlockRows));
  const int end = step_count(visible.end, kKeys);
  visible.end = max(visible.end, 1);

  // The splits take steps in turns, so a key's split does not move as its context grows.
  int step = item.split;
  if (const int skipped = visible.first / kKeys - step; skipped > 0) {
    step += (skipped + item.splits - 1) / item.splits * item.splits;
  }
  const int* table = args.tables + item.sequence_index * args.table_stride;
  const auto block_of = [&](int at) { return __ldg(table + Address{args, visible, at}.entry()); };
  int block = block_of(step);
  uint4 queries[kRowTiles];
#pragma unroll
  for (int tile = 0; tile < kRowTiles; ++tile) {
    const int row = tile * kTileTokens + MmaTile::member(lane);
    const Bits16* query = static_cast<const Bits16*>(args.queries) +
                          (item.sequence.first_query + rows.query(row)) * args.query_stride;
    queries[tile] =
        load_unit(query + rows.head(row) * kHeadSize, Keys<Cache, kHeadSize>::unit(warp, lane));
  }
  const float scale = args.scale * kLog2E * Cache::factor(args.cache, 0, item.kv_head);
  Keys<Cache, kHeadSize> keys;
  Values<Cache, kHeadSize> values;
  long long bytes = Address{args, visible, step}.own_bytes(block, item.kv_head);
  keys.load({args, visible, step}, bytes);
#pragma unroll
  for (int tile = 0; tile < kRowTiles; ++tile) memory.queries[tile][warp][lane] = queries[tile];

  const int own_query = rows.query(Softmax::row());
  const Visible own(args, item.sequence, own_query, own_query);
  // Zero. ptxas counts K's and V's loads together, so one's must end before the other's start.
  const auto after = [&](unsigned loaded) { return loaded & unsigned(args.sequences) >> 31; };
  Softmax softmax;
  ValueTile sums[kRowTiles];
#pragma unroll 1
  for (; step < end; step += item.splits) {
    const Address next{args, visible, step + item.splits};
    keys.decode();
    values.load({args, visible, step}, bytes + after(keys.pairs[1][kHeadSize / 8 - 1]));
    block = block_of(next.step);
    __syncthreads();
    keys.score(memory, tiles);
    __syncthreads();
    if (Softmax::has_work(tiles)) {
      softmax.weigh(memory, own.first - step * kKeys, own.end - step * kKeys, scale);
    }
    values.decode();
    bytes = next.own_bytes(block, item.kv_head) + after(values.pairs[kHeadSize / 32 - 1][3][1]);
    if (next.step < end) keys.load(next, bytes);
    __syncthreads();
    values.add_to(sums, memory, tiles);
  }

  const float total = butterfly_sum<Softmax::kLanes / 2>(softmax.total);
  if (threadIdx.x % Softmax::kLanes == 0 && Softmax::row() < rows.count()) {
    reinterpret_cast<float2*>(args.partial_stats)[rows.partial(Softmax::row())] = {
        softmax.top * scale, total};
  }
#pragma unroll
  for (int i = 0; i < 2 * kRowTiles; ++i) {
    const int row = i / 2 * kTileTokens + ValueTile::row(i % 2, lane);
    if (row >= rows.count()) continue;
    float* partial = args.partial_values + rows.partial(row) * kHeadSize + warp * kWarpSize;
#pragma unroll
    for (int j = 0; j < 4; j += 2) {
      *reinterpret_cast<float2*>(partial + ValueTile::column(j, lane)) = {
          sums[i / 2].sum(i % 2, j), sums[i / 2].sum(i % 2, j + 1)};
    }
  }
}

// Shares the card among the sequences by their work, unless a query's bits must not know of it.
template <int kKeys>
struct SharedCard {
  const DecodeArgs& args;
  float splits_a_step;
  int block_rows = kBlockRows;

  __device__ __forceinline__ int tiles(const Sequence& sequence) const {
    return (sequence.queries * args.group + block_rows - 1) / unsigned(block_rows);
  }
  __device__ __forceinline__ float steps(const Sequence& sequence) const {
    return step_count(min(sequence.length, args.behind + sequence.queries), kKeys);
  }

  __device__ __forceinline__ explicit SharedCard(const DecodeArgs& args) : args(args) {
    float total = 0.0f;
#pragma unroll 1
    for (int index = threadIdx.x % kWarpSize; index < args.sequences; index += kWarpSize) {
      const Sequence sequence(args, index);
      total += steps(sequence) * tiles(sequence);
    }
    // Where splits stay long, several waves of them end more evenly than one.
    constexpr float kLongSplit = 32;
    const float steps_a_block =
        __fdividef(butterfly_sum<kWarpSize / 2>(total) * args.cache.kv_heads, gridDim.x);
    const float waves = fminf(fmaxf(floorf(steps_a_block / kLongSplit), 1), kMaxWaves);
    splits_a_step = args.is_invariant ? args.max_splits : __fdividef(waves, steps_a_block);
    // Short contexts leave blocks idle, so each takes fewer rows. That changes no bit.
    const int parts = 6 * steps_a_block <= 1   ? 6
                      : 3 * steps_a_block <= 1 ? 3
                      : 2 * steps_a_block <= 1 ? 2
                                               : 1;
    block_rows = kBlockRows / parts;
  }

  __device__ __forceinline__ int splits(const Sequence& sequence) const {
    const int share = max(1, int(fmaf(steps(sequence), splits_a_step, 0.01f)));
    return min(min(share, args.max_splits), int(step_count(sequence.length, kKeys)));
  }
};

template <class Cache, int kHeadSize>
__device__ __forceinline__ void queries(const DecodeArgs& args) {
  const SharedCard<kStepKeys<kHeadSize>> cuts(args);
  for_each_item(args, cuts, [&](const Item& item) {
    attend_queries<Cache, kHeadSize>(args, item, cuts.block_rows);
  });
}
