// Convolution, recurrence and gated norm for a few tokens of each sequence, one block a head.
//
// All the heads of a key head convolve its query and key for themselves. The block that is last to
// have read their history writes the new one.
#pragma once

#include "common/gated_norm.cuh"
#include "sm70/gdn/convolution.cuh"
#include "sm70/gdn/delta_rule.cuh"

template <class Stored>
__device__ __forceinline__ void step(const GdnArgs& args) {
  constexpr int kSize = kGdnKeySize, kPairs = kSize / 2;
  enum Part { kQuery, kKey, kValue, kParts };
  __shared__ __align__(16) float2 convolved[kStepMaxTokens][kParts][kPairs];
  __shared__ StagedVector staged[kStepMaxTokens][2];
  __shared__ float2 gates[kStepMaxTokens];
  __shared__ __align__(16) float outputs[kStepMaxTokens][kSize];
  __shared__ uint2 norm_inputs[kStepMaxTokens][2][kWarpSize];  // z and the weight
  __shared__ bool is_last_reader;
  const unsigned thread = threadIdx.x, lane = thread % kGdnRowLanes, team = thread / kGdnRowLanes;
  const unsigned head = blockIdx.x, group = args.heads / args.key_heads, key_head = head / group;
  const GdnSequence sequence(args, blockIdx.y);
  const int count = min(sequence.count, kStepMaxTokens);
  if (!count) return clear_padding<Bits16>(args, head * kSize, kSize);

  StateRow<Stored> state(args.cache, sequence, head * kSize + team, lane);

  // The first warps convolve, one more opens the gates, and the last ones will norm a token each.
  const int part = thread / kPairs, gated_token = thread - kParts * kPairs;
  const int normed_token = (kStepThreads - 1 - thread) / kWarpSize, norm_lane = thread % kWarpSize;
  const int vector = part == kValue ? 2 * args.key_heads + head : part * args.key_heads + key_head;
  ChannelPair channels(args, sequence, vector * kSize + thread % kPairs * 2);
  if (part < kParts) {
    channels.load_taps();
    channels.load_history();
    unsigned inputs[] = {channels.input(-3), channels.input(-2), channels.input(-1),
                         channels.input(0)};
#pragma unroll 1
    for (int token = 0; token < count; ++token) {
      const unsigned next = channels.input(min(token + 1, count - 1));
      convolved[token][part][thread % kPairs] = channels.output(inputs);
#pragma unroll
      for (int i = 0; i < kGdnTaps; ++i) inputs[i] = i + 1 < kGdnTaps ? inputs[i + 1] : next;
    }
  } else if (gated_token < count) {
    gates[gated_token] = StoredGates::load(args, sequence.first + gated_token, head).open();
  } else if (normed_token < count) {
    const int column = head * kSize + norm_lane * (kSize / kWarpSize);
    norm_inputs[normed_token][0][norm_lane] =
        load_at<uint2>(args.z, sequence.first + normed_token, column);
    norm_inputs[normed_token][1][norm_lane] =
        __ldg(static_cast<const uint2*>(args.norm_weight) + norm_lane);
  }
  __syncthreads();

  unsigned earlier_readers = 0;
  unsigned* const arrivals = args.arrivals + blockIdx.y * args.key_heads + key_head;
  if (thread == kStepThreads / 2) earlier_readers = atomicInc(arrivals, group - 1);
  if (thread / kWarpSize * (kWarpSize / kGdnRowLanes) < 2 * count) {
    const int token = team / 2, own = team % 2;
    StoredVector::load(convolved[min(token, count - 1)][own], lane)
        .stage_normalized(staged[token][own], own == kQuery, lane);
  }
  __syncthreads();

#pragma unroll 1
  for (int token = 0; token < count; ++token) {
    const float value = reinterpret_cast<const float*>(convolved[token][kValue])[team];
    state.advance(LaneVector::load(staged[token][kKey], lane), value, gates[token]);
    float output = state.dot(LaneVector::load(staged[token][kQuery], lane));
    if (sequence.has_drafts || token + 1 == count) {
      state.store(sequence.slot(sequence.has_drafts ? token : 0));
    }
    // Neighbours first, as the recurrence kernel adds them.
#pragma unroll
    for (int mask = 1; mask < kGdnRowLanes; mask *= 2) {
      output += __shfl_xor_sync(kAllLanes, output, mask);
    }
    if (lane == 0) outputs[token][team] = output;
  }
  if (thread == kStepThreads / 2) is_last_reader = earlier_readers == group - 1;
  __syncthreads();

  if (part == kValue || (part < kValue && is_last_reader)) channels.store_history();
  if (normed_token >= count) return clear_padding<Bits16>(args, head * kSize, kSize);
  const float4 x = reinterpret_cast<const float4*>(outputs[normed_token])[norm_lane];
  const uint2 z = norm_inputs[normed_token][0][norm_lane],
              weight = norm_inputs[normed_token][1][norm_lane];
  const size_t row = size_t(sequence.first + normed_token) * args.heads + head;
  unsigned normed[2];
  gated_norm_row<2>({{x.x, x.y}, {x.z, x.w}}, {z.x, z.y}, {weight.x, weight.y}, args.eps, args.silu,
                    normed);
  static_cast<uint2*>(args.out)[row * kWarpSize + norm_lane] = {normed[0], normed[1]};
}
