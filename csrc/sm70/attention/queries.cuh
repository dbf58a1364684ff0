// Up to 48 rows that share a KV head, over one split of their context, on the tensor cores.
// docs/design/attention.md has the design.
//
// A step has three parts, with barriers between them. Each warp scores 16 keys; threads turn their
// own row's scores into weights; each warp sums 32 columns of all the step's values. K and V load
// straight into operands, and each is in flight while the other is multiplied.
#pragma once

#include "sm70/attention/operands.cuh"
#include "sm70/attention/row_softmax.cuh"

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
