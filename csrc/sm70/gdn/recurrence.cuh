// The gated delta rule over any number of tokens, one after another, with the state in registers.
//
// The chunked form pays only on tensor cores: on FP32 cores it does more arithmetic than this. A
// state's rows are independent, so a block takes 16 of them through the whole sequence.
#pragma once

#include "sm70/gdn/delta_rule.cuh"

// One lane's share of one token, on its way from memory.
struct TokenShare {
  StoredVector query, key;
  float2 values;
  StoredGates gates;
};

template <class Stored>
__device__ __forceinline__ void recur(const GdnArgs& args) {
  __shared__ StagedVector queries[kGdnBlockRows], keys[kGdnBlockRows];
  __shared__ float2 gates[kGdnBlockRows];
  __shared__ __align__(8) float values[kGdnBlockRows][kGdnBlockRows];
  // [token][row][lane]. Lanes are added after the tokens, off the chain from each to the next.
  __shared__ __align__(16) float outputs[kGdnBlockRows][kGdnBlockRows][kGdnRowLanes];
  // `team` is a row of the state while it advances, and a token while tokens are staged.
  const int lane = threadIdx.x % kGdnRowLanes, team = threadIdx.x / kGdnRowLanes;
  const int first_row = blockIdx.x * kGdnBlockRows, rows = args.heads * args.value_size;
  const int head = first_row / args.value_size, key_head = head / (args.heads / args.key_heads);
  const GdnSequence sequence(args, blockIdx.y);
  clear_padding<float>(args, first_row, kGdnBlockRows);
  if (!sequence.count) return;

  const int key_width = args.key_heads * kGdnKeySize;
  const auto load = [&](int start) {
    const size_t token = sequence.first + min(start + team, sequence.count - 1);
    const float* qkv = static_cast<const float*>(args.qkv.values) + token * args.qkv.stride;
    const float* query = qkv + key_head * kGdnKeySize;
    return TokenShare{
        StoredVector::load(query, lane), StoredVector::load(query + key_width, lane),
        __ldg(reinterpret_cast<const float2*>(qkv + 2 * key_width + first_row) + lane),
        StoredGates::load(args, token, head)};
  };
  TokenShare share = load(0);
  StateRow<Stored> state(args.cache, sequence, first_row + team, lane);

#pragma unroll 1
  for (int start = 0; start < sequence.count; start += kGdnBlockRows) {
    share.query.stage_normalized(queries[team], true, lane);
    share.key.stage_normalized(keys[team], false, lane);
    reinterpret_cast<float2*>(values[team])[lane] = share.values;
    if (lane == 0) {
      gates[team] = share.gates.open();
      sequence.keep_for_replay(args, start + team, head, gates[team]);
    }
    __syncthreads();
    share = load(start + kGdnBlockRows);

    const int count = min(kGdnBlockRows, sequence.count - start);
    LaneVector next_key = LaneVector::load(keys[0], lane);
    const auto take = [&](int token) {
      const LaneVector key = next_key, query = LaneVector::load(queries[token], lane);
      next_key = LaneVector::load(keys[(token + 1) % kGdnBlockRows], lane);
      state.advance(key, values[token][team], gates[token]);
      outputs[token][team][lane] = state.dot(query);
    };
    if (sequence.has_drafts) {
#pragma unroll 1
      for (int token = 0; token < count; ++token) {
        take(token);
        state.round();
        if (start + token == 0) state.store(sequence.slot);
      }
    } else {
#pragma unroll 2
      for (int token = 0; token < count; ++token) take(token);
    }
    __syncthreads();
    const auto output = [&](int row) { return sum_of_lanes(outputs[team][row]); };
    if (team < count) {
      const size_t token = sequence.first + start + team;
      static_cast<float2*>(args.out)[(token * rows + first_row) / 2 + lane] = {
          output(2 * lane), output(2 * lane + 1)};
    }
  }
  if (!sequence.has_drafts) state.store(sequence.slot);
}
