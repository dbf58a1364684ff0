// Takes the accepted drafts into the state, from the inputs and gates that their step left.
//
// A block has one head of one layer for one sequence, so one launch serves the whole model.
#pragma once

#include "sm70/gdn/convolution.cuh"
#include "sm70/gdn/delta_rule.cuh"

// How many drafts go into the state, and between which columns of the request's table.
struct ReplayedDrafts {
  int count = 0, from = 0, to = 0;

  __device__ __forceinline__ ReplayedDrafts(const GdnReplayArgs& args, int request) {
    count = min(max(__ldg(args.accepted + request) - 1, 0), args.max_drafts);
    from = to = args.columns ? __ldg(args.columns + request) : 0;
    if (!args.lengths) return;
    const int length = __ldg(args.lengths + request), beyond = length % args.slot_tokens;
    if (beyond <= count) to = length / args.slot_tokens - 1;
    count = beyond <= count ? count - beyond : 0;
  }
};

template <class Stored>
__device__ __forceinline__ void replay(const GdnReplayArgs& args) {
  constexpr int kDrafts = kStepMaxTokens, kRows = kReplayThreads / kGdnRowLanes;
  constexpr int kPairs = kGdnKeySize / 2;
  static_assert(kDrafts * kRows / 2 == kReplayThreads && kDrafts <= kRows);
  __shared__ StagedVector keys[kDrafts];
  __shared__ __align__(8) float values[kDrafts][kRows];
  __shared__ float2 gates[kDrafts];
  const long long request = __ldg(args.requests + blockIdx.y);
  if (request < 0 || request >= args.request_count) return;
  const ReplayedDrafts drafts(args, request);
  if (drafts.count == 0 && drafts.from == drafts.to) return;
  if (max(unsigned(drafts.from), unsigned(drafts.to)) >= args.table_size) return;

  const GdnReplayLayer& layer = args.layers[blockIdx.x / args.heads];
  const int* const table = layer.tables + request * args.table_stride;
  const unsigned from = table[drafts.from], to = table[drafts.to];
  if (max(from, to) >= args.slots) return;
  const int thread = threadIdx.x, lane = thread % kGdnRowLanes, team = thread / kGdnRowLanes;
  const int head = blockIdx.x % args.heads, key_head = head / (args.heads / args.key_heads);
  const int first_value = 2 * args.key_heads * kGdnKeySize;
  const int channels = first_value + args.heads * args.value_size;
  // The history begins two inputs before the step's first token, so three before its first draft.
  const auto convolved = [&](int draft, int channel) {
    const Bits16* const oldest = static_cast<const Bits16*>(layer.histories) +
                                 from * args.history_stride + (draft * channels + channel);
    unsigned inputs[kGdnTaps];
#pragma unroll
    for (int tap = 0; tap < kGdnTaps; ++tap) {
      inputs[tap] = *reinterpret_cast<const unsigned*>(oldest + tap * channels);
    }
    return convolve_pair(static_cast<const uint4*>(layer.taps)[channel / 2], inputs);
  };

  // More drafts than a fused step can have take several turns, each from what the last one stored.
#pragma unroll 1
  for (int first = 0; first == 0 || first < drafts.count; first += kDrafts) {
    const int count = min(drafts.count - first, kDrafts);
#pragma unroll 1
    for (int at = thread; at < count * kPairs; at += kReplayThreads) {
      const int channel = (args.key_heads + key_head) * kGdnKeySize + 2 * (at % kPairs);
      reinterpret_cast<float2*>(keys)[at] = convolved(first + at / kPairs, channel);
    }
    if (thread < count) {
      const size_t draft = size_t(from) * args.max_drafts + first + thread;
      gates[thread] = static_cast<const float2*>(layer.gates)[draft * args.heads + head];
    }
    __syncthreads();
    if (thread / kWarpSize * (kWarpSize / kGdnRowLanes) < count) {
      StagedVector& key = keys[min(team, count - 1)];  // the teams beyond store the last again
      StoredVector::load(key, lane).stage_normalized(key, false, lane);
    }

#pragma unroll 1
    for (int row = 0; row < args.value_size; row += kRows) {
      const int first_row = head * args.value_size + row, rows = min(args.value_size - row, kRows);
      StateRow<Stored> state(layer.states, args.state_stride, first_row + team, lane);
      if (team < rows) state.load(first ? to : from);
      if (const int draft = thread / (kRows / 2), own = thread % (kRows / 2) * 2;
          draft < count && own < rows) {
        reinterpret_cast<float2&>(values[draft][own]) =
            convolved(first + draft, first_value + first_row + own);
      }
      __syncthreads();
      if (team < rows) {
#pragma unroll 1
        for (int draft = 0; draft < count; ++draft) {
          state.advance(LaneVector::load(keys[draft], lane), values[draft][team], gates[draft]);
          state.round();
        }
        state.store(to);
      }
      __syncthreads();
    }
  }
}
