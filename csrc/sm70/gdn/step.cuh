// Convolution, recurrence and gated norm for up to kTokens tokens of each sequence.
//
// kBlocks blocks share the rows of a head's state, since one SM a head would leave most of them
// idle through all the tokens. The last of them to finish norms the head.
//
// All the blocks of a key head convolve its query and key for themselves. The one that is last to
// have read their history writes the new one.
#pragma once

#include "common/gated_norm.cuh"
#include "sm70/gdn/convolution.cuh"
#include "sm70/gdn/delta_rule.cuh"

// Whether the other blocks that count on `arrivals` have all been here, and their stores are in.
template <int kBlocks>
__device__ __forceinline__ bool arrives_last(unsigned* arrivals) {
  __threadfence();
  __syncthreads();
  const bool is_last = threadIdx.x == 0 && atomicInc(arrivals, kBlocks - 1) == kBlocks - 1;
  if (is_last) __threadfence();
  return __syncthreads_or(is_last);
}

template <class Stored, int kTokens, int kBlocks>
__device__ __forceinline__ void step(const GdnArgs& args) {
  constexpr int kSize = kGdnKeySize, kPairs = kSize / 2, kPast = ChannelPair::kPast;
  constexpr int kRows = kSize / kBlocks, kThreads = kStepThreads / kBlocks;
  constexpr int kWarps = kThreads / kWarpSize, kNormTurns = (kTokens + kWarps - 1) / kWarps;
  constexpr int kTeamsOfAWarp = kWarpSize / kGdnRowLanes;
  enum Part { kQuery, kKey, kValue, kParts };
  static_assert(kThreads >= kParts * kPairs + kTokens && kRows >= 2 * kTokens);
  static_assert((kBlocks == 1) == (kTokens == 1));
  __shared__ StagedVector staged[kTokens][2];  // query and key: convolved, and then normalized
  __shared__ __align__(8) float values[kTokens][kRows];
  __shared__ float2 gates[kTokens];
  __shared__ __align__(16) float own_readouts[kSize];
  // Of several tokens, the lanes are added afterwards, off the chain from each token to the next.
  __shared__ __align__(16) float lane_readouts[kTokens][kRows][kGdnRowLanes];
  __shared__ uint2 norm_inputs[kTokens][2][kWarpSize];  // z and the weight
  __shared__ bool is_last_reader;
  const unsigned thread = threadIdx.x, lane = thread % kGdnRowLanes, team = thread / kGdnRowLanes;
  const unsigned head = blockIdx.x / kBlocks, first_row = blockIdx.x * kRows;
  const unsigned group = args.heads / args.key_heads, key_head = head / group;
  const GdnSequence sequence(args, blockIdx.y);
  const int count = min(sequence.count, kTokens);
  if (!count) return clear_padding<Bits16>(args, first_row, kRows);

  StateRow<Stored> state(args.cache, sequence, first_row + team, lane);

  // The first warps convolve, one more opens the gates, and the last ones will norm a token each.
  const int part = thread / kPairs, pair = thread % kPairs, gated_token = thread - kParts * kPairs;
  const int first_normed = (kThreads - 1 - thread) / kWarpSize, norm_lane = thread % kWarpSize;
  const bool owns_values = part == kValue && pair < kRows / 2;
  const int first_channel = part == kValue ? 2 * args.key_heads * kSize + first_row
                                           : (part * args.key_heads + key_head) * kSize;
  ChannelPair channels(args, sequence, first_channel + 2 * pair);
  uint2 z[kNormTurns], weight;
#pragma unroll
  for (int turn = 0, token = first_normed; turn < kNormTurns; ++turn, token += kWarps) {
    if (token >= count) break;
    const int column = head * kSize + norm_lane * (kSize / kWarpSize);
    z[turn] = load_at<uint2>(args.z, sequence.first + token, column);
    if (turn == 0) weight = __ldg(static_cast<const uint2*>(args.norm_weight) + norm_lane);
  }
  unsigned inputs[kPast + kTokens];
  if (part < kValue || owns_values) {
    channels.load_taps();
    channels.load_history();
#pragma unroll
    for (int i = 0; i < kPast + kTokens; ++i) {
      inputs[i] = channels.input(i > kPast ? min(i - kPast, count - 1) : i - kPast);
    }
#pragma unroll
    for (int token = 0; token < kTokens; ++token) {
      void* const vector = owns_values ? static_cast<void*>(values[token]) : staged[token][part];
      static_cast<float2*>(vector)[pair] = channels.output(inputs + token);
    }
  } else if (part >= kParts && gated_token < count) {
    gates[gated_token] = StoredGates::load(args, sequence.first + gated_token, head).open();
    if (kTokens > 1) sequence.keep_for_replay(args, gated_token, head, gates[gated_token]);
  }
#pragma unroll
  for (int turn = 0, token = first_normed; turn < kNormTurns; ++turn, token += kWarps) {
    if (token >= count) break;
    norm_inputs[token][0][norm_lane] = z[turn];
    norm_inputs[token][1][norm_lane] = weight;
  }
  __syncthreads();

  unsigned earlier_readers = 0;
  unsigned* const arrivals = args.arrivals + blockIdx.y * (args.key_heads + args.heads);
  const unsigned other_readers = group * kBlocks - 1;
  if (thread == kThreads / 2) earlier_readers = atomicInc(arrivals + key_head, other_readers);
  if (thread / kWarpSize * kTeamsOfAWarp < 2 * count) {
    // With one token, the warp's other two teams store the same values again.
    StagedVector& vector = staged[min(team / 2, kTokens - 1)][team % 2];
    StoredVector::load(vector, lane).stage_normalized(vector, team % 2 == kQuery, lane);
  }
  __syncthreads();

  if constexpr (kTokens == 1) {
    state.advance(LaneVector::load(staged[0][kKey], lane), values[0][team], gates[0]);
    float readout = state.dot(LaneVector::load(staged[0][kQuery], lane));
    state.store(sequence.slot);
#pragma unroll
    for (int mask = 1; mask < kGdnRowLanes; mask *= 2) {  // in the order of sum_of_lanes()
      readout += __shfl_xor_sync(kAllLanes, readout, mask);
    }
    if (lane == 0) own_readouts[team] = readout;
  } else {
    LaneVector next_key = LaneVector::load(staged[0][kKey], lane);
#pragma unroll 2
    for (int token = 0; token < count; ++token) {
      const LaneVector key = next_key, query = LaneVector::load(staged[token][kQuery], lane);
      next_key = LaneVector::load(staged[(token + 1) % kTokens][kKey], lane);
      state.advance(key, values[token][team], gates[token]);
      lane_readouts[token][team][lane] = state.dot(query);
      if (token == sequence.stored_token()) state.store(sequence.slot);
      if (sequence.has_drafts) state.round();
    }
  }
  if (thread == kThreads / 2) is_last_reader = earlier_readers == other_readers;
  const auto head_row = [&](int token) {
    return size_t(sequence.first + token) * args.heads + head;
  };
  bool norms = true;
  __syncthreads();
  if constexpr (kBlocks > 1) {
#pragma unroll
    for (int turn = 0; turn < kTokens * kRows / kThreads; ++turn) {
      const int token = (turn * kThreads + thread) / kRows, row = thread % kRows;
      if (token >= count) break;
      args.readouts[head_row(token) * kSize + first_row % kSize + row] =
          sum_of_lanes(lane_readouts[token][row]);
    }
  }
  if constexpr (kBlocks > 1) norms = arrives_last<kBlocks>(arrivals + args.key_heads + head);

#pragma unroll
  for (int turn = 0, token = first_normed; turn < kNormTurns; ++turn, token += kWarps) {
    if (!norms || token >= count) break;
    const float* const row = kBlocks == 1 ? own_readouts : args.readouts + head_row(token) * kSize;
    const float4* const own = reinterpret_cast<const float4*>(row) + norm_lane;
    const float4 x = kBlocks == 1 ? *own : __ldcg(own);
    const uint2 gate = norm_inputs[token][0][norm_lane], gain = norm_inputs[token][1][norm_lane];
    unsigned normed[2];
    gated_norm_row<2>({{x.x, x.y}, {x.z, x.w}}, {gate.x, gate.y}, {gain.x, gain.y}, args.eps,
                      args.silu, normed);
    static_cast<uint2*>(args.out)[head_row(token) * kWarpSize + norm_lane] = {normed[0], normed[1]};
  }
  if (owns_values || (part < kValue && is_last_reader)) channels.store_history(inputs);
  clear_padding<Bits16>(args, first_row, kRows);
}
