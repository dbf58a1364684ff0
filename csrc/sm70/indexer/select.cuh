// Scores a token's closed spans, and lists the best in order, followed by the open one.
#pragma once

#include "common/reductions.cuh"
#include "sm70/indexer/rows.cuh"

struct Reach {
  int token, spans, open_tokens;

  __device__ __forceinline__ explicit Reach(const IndexSelectArgs& args)
      : token(args.first_token + blockIdx.x) {
    const int length =
        min(max(int(__ldg(args.tokens.places + token)) + 1, 0), args.max_spans * kSpanTokens);
    spans = length / kSpanTokens;
    open_tokens = length % kSpanTokens;
  }
};

// score = sum over the heads of max(0, query . key). Sixteen lanes take four keys in a step.
__device__ __forceinline__ void score(const IndexSelectArgs& args) {
  constexpr int kTeamKeys = 4, kStepKeys = kScoreThreads / kIndexUnits * kTeamKeys;
  const Reach reach(args);
  if (reach.spans <= args.budget || blockIdx.y * kStepKeys >= reach.spans) return;
  const int lane = threadIdx.x % kIndexUnits;
  const int* table =
      args.keys.tables + sequence_of(args.tokens, reach.token) * args.keys.table_stride;
  float queries[kIndexHeads][kUnitValues];
#pragma unroll
  for (int head = 0; head < kIndexHeads; ++head) {
    const uint4 unit =
        load_unit(args.queries, (reach.token * kIndexHeads + head) * kIndexUnits + lane);
#pragma unroll
    for (int i = 0; i < kUnitValues; ++i) queries[head][i] = value_of<Fp16>(unit, i);
  }

#pragma unroll 1
  for (int step = blockIdx.y * kStepKeys; step < reach.spans; step += gridDim.y * kStepKeys) {
    // Past the end, a team reads the last four rows again. They lie in one block.
    const int own = step + threadIdx.x / kIndexUnits * kTeamKeys;
    const unsigned first = min(own, (reach.spans - 1) & -kTeamKeys), rows = args.keys.block_rows;
    const uint4* units = row_in<kIndexUnits>(args.keys, __ldg(table + first / rows), first % rows);
    uint4 keys[kTeamKeys];
#pragma unroll
    for (int k = 0; k < kTeamKeys; ++k) keys[k] = __ldg(units + k * kIndexUnits + lane);
#pragma unroll
    for (int k = 0; k < kTeamKeys; ++k) {
      float dots[kIndexHeads] = {};
#pragma unroll
      for (int i = 0; i < kUnitValues; ++i) {
#pragma unroll
        for (int head = 0; head < kIndexHeads; ++head) {
          dots[head] = fmaf(queries[head][i], value_of<Fp16>(keys[k], i), dots[head]);
        }
      }
      const float dot = butterfly_sum<2>(scatter_sums<4>(dots, lane));
      float total = dot > 0.0f ? dot : 0.0f;  // never -0 or NaN, so its bits order as it does
      total += __shfl_xor_sync(kAllLanes, total, 4);
      total += __shfl_xor_sync(kAllLanes, total, 8);
      if (lane == 0 && own + k < reach.spans) {
        args.scores[size_t(blockIdx.x) * args.max_spans + own + k] = total;
      }
    }
  }
}

// The lowest score that is chosen, and how many of the spans with just that score are.
struct Cut {
  unsigned score;
  int ties;
};

// A byte at a time, from the highest.
__device__ __forceinline__ Cut find_cut(const unsigned* scores, int spans, int budget) {
  constexpr int kBins = 256;
  __shared__ int counts[kBins];
  __shared__ Cut found;
  Cut cut{0, budget};
#pragma unroll 1
  for (int shift = 24; shift >= 0; shift -= 8) {
    if (threadIdx.x < kBins) counts[threadIdx.x] = 0;
    __syncthreads();
    const unsigned settled = ~0xffu << shift;
#pragma unroll 4
    for (int span = threadIdx.x; span < spans; span += kSelectThreads) {
      const unsigned bits = __ldg(scores + span);
      if ((bits & settled) == cut.score) atomicAdd(counts + (bits >> shift) % kBins, 1);
    }
    __syncthreads();
    if (threadIdx.x < kWarpSize) {
      constexpr int kOwn = kBins / kWarpSize;
      const int top = kBins - 1 - threadIdx.x * kOwn;
      int own = 0;
#pragma unroll
      for (int i = 0; i < kOwn; ++i) own += counts[top - i];
      int above = own;
#pragma unroll
      for (int distance = 1; distance < kWarpSize; distance *= 2) {
        const int before = __shfl_up_sync(kAllLanes, above, distance);
        if (threadIdx.x >= distance) above += before;
      }
      above -= own;
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        const int count = counts[top - i];
        if (above < cut.ties && cut.ties <= above + count) {
          found = {cut.score | unsigned(top - i) << shift, cut.ties - above};
        }
        above += count;
      }
    }
    __syncthreads();
    cut = found;
  }
  return cut;
}

// Calls take(place, span) for the best spans. Of equal ones, the earliest win.
template <class Take>
__device__ __forceinline__ void take_best(const unsigned* scores, int spans, int budget,
                                          Take take) {
  constexpr int kWarps = kSelectThreads / kWarpSize;
  __shared__ int2 warp_counts[kWarps];
  const Cut cut = find_cut(scores, spans, budget);
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int share = (spans + kSelectThreads - 1) / kSelectThreads * kWarpSize;
  int2 before = {};  // better than the cut, and equal to it
  const auto walk = [&](bool takes) {
#pragma unroll 1
    for (int first = warp * share; first < min((warp + 1) * share, spans); first += kWarpSize) {
      const bool live = first + lane < spans;
      const unsigned bits = live ? __ldg(scores + first + lane) : 0, earlier = (1u << lane) - 1;
      const bool is_better = bits > cut.score, is_equal = live && bits == cut.score;
      const unsigned better = __ballot_sync(kAllLanes, is_better);
      const unsigned equal = __ballot_sync(kAllLanes, is_equal);
      const int ties = before.y + __popc(equal & earlier);
      if (takes && (is_better || (is_equal && ties < cut.ties))) {
        take(before.x + __popc(better & earlier) + min(ties, cut.ties), first + lane);
      }
      before = {before.x + __popc(better), before.y + __popc(equal)};
    }
  };
  walk(false);
  if (lane == 0) warp_counts[warp] = before;
  __syncthreads();
  before = {};
  for (int other = 0; other < warp; ++other) {
    before = {before.x + warp_counts[other].x, before.y + warp_counts[other].y};
  }
  walk(true);
}

__device__ __forceinline__ void select(const IndexSelectArgs& args) {
  const Reach reach(args);
  const int* pages =
      args.page_tables + sequence_of(args.tokens, reach.token) * args.page_table_stride;
  int* addresses = args.addresses + size_t(reach.token) * (args.budget + 1);
  const auto take = [&](int place, unsigned span) {
    addresses[place] = unsigned(__ldg(pages + span / args.page_spans)) * args.page_size +
                       span % args.page_spans * args.span_size;
  };
  const int taken = min(reach.spans, args.budget);
  if (threadIdx.x == 0) {
    if (reach.open_tokens) take(taken, reach.spans);
    args.lengths[reach.token] = taken * kSpanTokens + reach.open_tokens;
    args.starts[reach.token + 1] = reach.token + 1;
    if (reach.token == 0) args.starts[0] = 0;
  }
  if (reach.spans <= args.budget) {
    for (int span = threadIdx.x; span < taken; span += kSelectThreads) take(span, span);
    return;
  }
  const float* scores = args.scores + size_t(blockIdx.x) * args.max_spans;
  take_best(reinterpret_cast<const unsigned*>(scores), reach.spans, args.budget, take);
}
