// Convolution, recurrence and gated norm for up to kTokens tokens of each sequence.
//
// kBlocks blocks share the rows of a head's state: each draft writes a whole state, which is more
// than one SM a head can store in time. The last of them to finish norms the head.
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
  enum Part { kQuery, kKey, kValue, kParts };
  static_assert(kThreads >= kParts * kPairs + kTokens && kThreads >= kTokens * kWarpSize);
  constexpr int kTeamsOfAWarp = kWarpSize / kGdnRowLanes;
  __shared__ __align__(16) float2 convolved[kTokens][kParts][kPairs];
  __shared__ StagedVector staged[kTokens * 2 < kTeamsOfAWarp ? 2 : kTokens][2];
  __shared__ float2 gates[kTokens];
  __shared__ __align__(16) float own_readouts[kTokens][kSize];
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
  const int normed_token = (kThreads - 1 - thread) / kWarpSize, norm_lane = thread % kWarpSize;
  const bool owns_values = part == kValue && pair < kRows / 2;
  const int first_channel = part == kValue ? 2 * args.key_heads * kSize + first_row
                                           : (part * args.key_heads + key_head) * kSize;
  ChannelPair channels(args, sequence, first_channel + 2 * pair);
  uint2 z, weight;
  if (normed_token < count) {
    const int column = head * kSize + norm_lane * (kSize / kWarpSize);
    z = load_at<uint2>(args.z, sequence.first + normed_token, column);
    weight = __ldg(static_cast<const uint2*>(args.norm_weight) + norm_lane);
  }
  if (part < kValue || owns_values) {
    channels.load_taps();
    channels.load_history();
    unsigned inputs[kPast + kTokens];
#pragma unroll
    for (int i = 0; i < kPast + kTokens; ++i) {
      inputs[i] = channels.input(i > kPast ? min(i - kPast, count - 1) : i - kPast);
    }
#pragma unroll
    for (int token = 0; token < kTokens; ++token) {
      convolved[token][part][pair] = channels.output(inputs + token);
    }
  } else if (part >= kParts && gated_token < count) {
    gates[gated_token] = StoredGates::load(args, sequence.first + gated_token, head).open();
  }
  if (normed_token < count) {
    norm_inputs[normed_token][0][norm_lane] = z;
    norm_inputs[normed_token][1][norm_lane] = weight;
  }
  __syncthreads();

  unsigned earlier_readers = 0;
  unsigned* const arrivals = args.arrivals + blockIdx.y * (args.key_heads + args.heads);
  const unsigned other_readers = group * kBlocks - 1;
  if (thread == kThreads / 2) earlier_readers = atomicInc(arrivals + key_head, other_readers);
  if (thread / kWarpSize * kTeamsOfAWarp < 2 * count) {
    const int token = team / 2, own = team % 2;
    StoredVector::load(convolved[min(token, count - 1)][own], lane)
        .stage_normalized(staged[token][own], own == kQuery, lane);
  }
  __syncthreads();

  const auto head_row = [&](int token) {
    return size_t(sequence.first + token) * args.heads + head;
  };
  const auto readouts = [&](int token) {
    return kBlocks == 1 ? own_readouts[token] : args.readouts + head_row(token) * kSize;
  };
#pragma unroll 1
  for (int token = 0; token < count; ++token) {
    const float value = reinterpret_cast<const float*>(convolved[token][kValue])[team];
    state.advance(LaneVector::load(staged[token][kKey], lane), value, gates[token]);
    float readout = state.dot(LaneVector::load(staged[token][kQuery], lane));
    if (sequence.has_drafts || token + 1 == count) {
      state.store(sequence.slot(sequence.has_drafts ? token : 0));
    }
    // Neighbours first, as the recurrence kernel adds them.
#pragma unroll
    for (int mask = 1; mask < kGdnRowLanes; mask *= 2) {
      readout += __shfl_xor_sync(kAllLanes, readout, mask);
    }
    if (lane == 0) readouts(token)[first_row % kSize + team] = readout;
  }
  if (thread == kThreads / 2) is_last_reader = earlier_readers == other_readers;
  bool norms = true;
  if constexpr (kBlocks == 1) {
    __syncthreads();
  } else {
    norms = arrives_last<kBlocks>(arrivals + args.key_heads + head);
  }

  if (norms && normed_token < count) {
    const float4* const own = reinterpret_cast<const float4*>(readouts(normed_token)) + norm_lane;
    const float4 x = kBlocks == 1 ? *own : __ldcg(own);
    z = norm_inputs[normed_token][0][norm_lane];
    weight = norm_inputs[normed_token][1][norm_lane];
    unsigned normed[2];
    gated_norm_row<2>({{x.x, x.y}, {x.z, x.w}}, {z.x, z.y}, {weight.x, weight.y}, args.eps,
                      args.silu, normed);
    static_cast<uint2*>(args.out)[head_row(normed_token) * kWarpSize + norm_lane] = {normed[0],
                                                                                     normed[1]};
  }
  if (owns_values || (part < kValue && is_last_reader)) channels.store_history();
  clear_padding<Bits16>(args, first_row, kRows);
}
