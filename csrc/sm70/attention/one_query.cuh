// Flash-decoding: a sequence's only query, over one split of its context, on the FP32 cores.
//
// A team is the lanes that span a head, eight values each. It keeps a tile of query heads and their
// sums in registers, so a unit of K or V is loaded once for all of them.
#pragma once

#include "common/activations.cuh"
#include "common/reductions.cuh"
#include "sm70/attention/cache.cuh"
#include "sm70/attention/merge.cuh"
#include "sm70/attention/work.cuh"

// Weights may reach 2^8 before their base moves: FP32 loses nothing, and rescaling becomes rare.
constexpr float kBaseSlack = 8.0f;

template <class Cache, int kHeadSize, int kTile>
struct Team {
  static constexpr int kLanes = kHeadSize / kUnitValues, kCount = kDecodeThreads / kLanes;
  static constexpr int kStepTokens = kCount * kTeamTokens;
  // Each quarter of the lanes owns one of a step's tokens, and holds token own ^ s in its slot s.
  // So a sum over lanes, and the weights' way back, take shuffles and no selects.
  static constexpr int kQuarter = kLanes / kTeamTokens;
  using Slots = typename Cache::Unit[kTeamTokens];
  struct Step {
    Slots keys, values;
  };

  float queries[kTile][kUnitValues];  // scaled, for scores in powers of two
  float sums[kTile][kUnitValues] = {};
  float bases[kTile], totals[kTile] = {};

  __device__ __forceinline__ void score(const Slots& keys, float (&scores)[kTile]) const {
    float dots[kTile][kTeamTokens] = {};
#pragma unroll
    for (int slot = 0; slot < kTeamTokens; ++slot) {
#pragma unroll
      for (int i = 0; i < kUnitValues; ++i) {
        const float key = Cache::value(keys[slot], i);
#pragma unroll
        for (int h = 0; h < kTile; ++h) dots[h][slot] = fmaf(queries[h][i], key, dots[h][slot]);
      }
    }
#pragma unroll
    for (int h = 0; h < kTile; ++h) {
      const float own = dots[h][0] + __shfl_xor_sync(kAllLanes, dots[h][2], 2 * kQuarter);
      const float other = dots[h][1] + __shfl_xor_sync(kAllLanes, dots[h][3], 2 * kQuarter);
      scores[h] = butterfly_sum<kQuarter / 2>(own + __shfl_xor_sync(kAllLanes, other, kQuarter));
    }
  }

  __device__ __forceinline__ void raise_bases(const float (&scores)[kTile]) {
    float excess = 0.0f;
#pragma unroll
    for (int h = 0; h < kTile; ++h) excess = fmaxf(excess, scores[h] - bases[h]);
    if (!__any_sync(kAllLanes, excess > kBaseSlack)) return;
#pragma unroll
    for (int h = 0; h < kTile; ++h) {
      float base = fmaxf(bases[h], scores[h]);
      base = fmaxf(base, __shfl_xor_sync(kAllLanes, base, kQuarter));
      base = fmaxf(base, __shfl_xor_sync(kAllLanes, base, 2 * kQuarter));
      const float shrink = exp2_flushing(bases[h] - base);
      bases[h] = base;
      totals[h] *= shrink;
#pragma unroll
      for (int i = 0; i < kUnitValues; ++i) sums[h][i] *= shrink;
    }
  }

  __device__ __forceinline__ void add(const Slots& values, const float (&scores)[kTile]) {
    float own[kTile];
#pragma unroll
    for (int h = 0; h < kTile; ++h) totals[h] += own[h] = exp2_flushing(scores[h] - bases[h]);
#pragma unroll
    for (int slot = 0; slot < kTeamTokens; ++slot) {
#pragma unroll
      for (int h = 0; h < kTile; ++h) {
        const float weight = slot ? __shfl_xor_sync(kAllLanes, own[h], slot * kQuarter) : own[h];
#pragma unroll
        for (int i = 0; i < kUnitValues; ++i) {
          sums[h][i] = fmaf(weight, Cache::value(values[slot], i), sums[h][i]);
        }
      }
    }
  }
};

// Adds the block's teams in order, and leaves the result for the merge.
template <int kHeadSize, int kTile, class Teams>
__device__ __forceinline__ void leave_partials(const DecodeArgs& args, const Teams& team, int first,
                                               int live_heads) {
  constexpr int kFloat4s = kHeadSize / 4;
  __shared__ float4 sums[Teams::kCount][kTile][kFloat4s];
  __shared__ float2 stats[kTile][Teams::kCount];
  const int index = threadIdx.x / Teams::kLanes, lane = threadIdx.x % Teams::kLanes;
#pragma unroll
  for (int h = 0; h < kTile; ++h) {
    const float (&own)[kUnitValues] = team.sums[h];
    sums[index][h][2 * lane] = {own[0], own[1], own[2], own[3]};
    sums[index][h][2 * lane + 1] = {own[4], own[5], own[6], own[7]};
    float total = team.totals[h] + __shfl_xor_sync(kAllLanes, team.totals[h], Teams::kQuarter);
    total += __shfl_xor_sync(kAllLanes, total, 2 * Teams::kQuarter);
    if (lane == 0) stats[h][index] = {team.bases[h], total};
  }
  __syncthreads();
#pragma unroll 1
  for (int at = threadIdx.x; at < live_heads * kFloat4s; at += kDecodeThreads) {
    const int h = at / kFloat4s, four = at % kFloat4s;
    WeightedSum merged;
#pragma unroll
    for (int other = 0; other < Teams::kCount; ++other) merged.reach(stats[h][other].x);
#pragma unroll
    for (int other = 0; other < Teams::kCount; ++other)
      merged.add(stats[h][other], sums[other][h][four]);
    const int partial = first + h * args.max_splits;
    reinterpret_cast<float4*>(args.partial_values)[partial * kFloat4s + four] = merged.sum;
    if (four == 0) reinterpret_cast<float2*>(args.partial_stats)[partial] = merged.stats();
  }
  __syncthreads();
}

template <class Cache, int kHeadSize, int kTile>
__device__ __forceinline__ void attend(const DecodeArgs& args, const Item& item) {
  using Teams = Team<Cache, kHeadSize, kTile>;
  const PagedCache& cache = args.cache;
  const int length = item.sequence.length;
  const unsigned steps = step_count(length, Teams::kStepTokens), splits = item.splits;
  const int lane = threadIdx.x % Teams::kLanes, own = lane / Teams::kQuarter;
  const int team_start = threadIdx.x / Teams::kLanes * kTeamTokens;
  const int first_step = item.split * steps / splits;
  int steps_left = (item.split + 1) * steps / splits - first_step;
  int position = first_step * Teams::kStepTokens + team_start;

  // Past the end, a team rereads the last token at a weight of zero: the rest may hold NaN.
  const int* table = args.tables + item.sequence_index * args.table_stride;
  const auto first_token = [&](int at) -> unsigned { return min(at, (length - 1) & -kTeamTokens); };
  const auto entry = [&](int at) { return table_entry(args, first_token(at)); };
  using Value = typename Cache::Value;
  using Unit = typename Cache::Unit;
  const unsigned row_bytes = cache.kv_heads * kHeadSize * sizeof(Value);
  const Value* column =
      static_cast<const Value*>(cache.values) + (item.kv_head * kHeadSize + lane * kUnitValues);
  const auto load = [&](int at, int block) {
    const unsigned first = first_token(at), row = first - entry(at) * cache.block_size;
    const char* keys =
        reinterpret_cast<const char*>(column + valid_block(cache, block) * cache.block_stride) +
        size_t(row) * row_bytes;
    const char* values = keys + args.value_offset;
    typename Teams::Step step;
#pragma unroll
    for (int slot = 0; slot < kTeamTokens; ++slot) {
      const unsigned offset = min(unsigned(own ^ slot), length - 1 - first) * row_bytes;
      step.keys[slot] = load_streaming(reinterpret_cast<const Unit*>(keys + offset));
      step.values[slot] = load_streaming(reinterpret_cast<const Unit*>(values + offset));
    }
    return step;
  };

  const int first_block = __ldg(table + entry(position));
  int next_block = __ldg(table + entry(position + Teams::kStepTokens));
  const int first_head = item.kv_head * args.group + item.tile * kTile;
  const int live_heads = min(kTile, args.group - item.tile * kTile);
  const Bits16* query =
      static_cast<const Bits16*>(args.queries) + item.sequence.first_query * args.query_stride;
  uint4 stored_queries[kTile];
#pragma unroll
  for (int h = 0; h < kTile; ++h) {
    stored_queries[h] = load_unit(query + (first_head + min(h, live_heads - 1)) * kHeadSize, lane);
  }
  const float scale = args.scale * kLog2E * Cache::factor(cache, 0, item.kv_head);
  typename Teams::Step next = load(position, first_block);
  Teams team;
#pragma unroll
  for (int h = 0; h < kTile; ++h) {
    team.bases[h] = kLowestBase;
#pragma unroll
    for (int i = 0; i < kUnitValues; ++i)
      team.queries[h][i] = value_of<Fp16>(stored_queries[h], i) * scale;
  }

  // The next step's tokens, and the block number of the one after, are in flight during this one.
#pragma unroll 1
  do {
    const bool is_live = position + own < length;
    const typename Teams::Step step = next;
    position += Teams::kStepTokens;
    if (--steps_left > 0) {
      next = load(position, next_block);
      next_block = __ldg(table + entry(position + Teams::kStepTokens));
    }
    float scores[kTile];
    team.score(step.keys, scores);
#pragma unroll
    for (int h = 0; h < kTile; ++h) scores[h] = is_live ? scores[h] : kNoScore;
    team.raise_bases(scores);
    team.add(step.values, scores);
  } while (steps_left > 0);

  leave_partials<kHeadSize, kTile>(
      args, team, first_partial(args, item.sequence_index, 0, first_head) + item.split, live_heads);
}

// A split costs some three steps on top of its own, which a lone row can spare and a batch cannot.
// So splits have eight steps, or down to two while they are few.
template <int kStepTokens>
struct ByLength {
  const DecodeArgs& args;

  __device__ __forceinline__ int tiles(const Sequence& sequence) const {
    return sequence.queries * args.tiles;
  }
  __device__ __forceinline__ int splits(const Sequence& sequence) const {
    constexpr unsigned kFew = 32;
    const unsigned steps = step_count(sequence.length, kStepTokens);
    return min(int(min((steps + 1) / 2, max(kFew, steps / 8))), args.max_splits);
  }
};

template <class Cache, int kHeadSize, int kTile>
__device__ __forceinline__ void one_query(const DecodeArgs& args) {
  for_each_item(args, ByLength<Team<Cache, kHeadSize, kTile>::kStepTokens>{args},
                [&](const Item& item) { attend<Cache, kHeadSize, kTile>(args, item); });
}
