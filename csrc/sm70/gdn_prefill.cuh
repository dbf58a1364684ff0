// The gated delta rule, one token after another, with the state in FP32 registers.
//
// The chunked form pays only on tensor cores: on FP32 cores it does more arithmetic than this. A
// state's rows are independent, so a block takes 16 of them through the whole sequence.
#include "common/reductions.cuh"
#include "common/units.cuh"
#include "sm70/gdn_prefill.h"

constexpr int kLaneValues = kGdnKeySize / kGdnRowLanes, kLaneQuads = kLaneValues / 4;

// One lane's share of one token, on its way from memory.
struct TokenShare {
  HalfGroup query, key;
  unsigned values;
  float log_decay;
  Bits16 rate;
};

using StagedVector = float4[kLaneQuads][kGdnRowLanes];

__device__ __forceinline__ void stage_normalized(StagedVector& staged, const HalfGroup& stored,
                                                 float gain, int lane) {
  float squares = 0.0f;
#pragma unroll
  for (int i = 0; i < HalfGroup::kPairs; ++i) {
    const float2 pair = to_floats(stored.pair(i));
    squares = fmaf(pair.y, pair.y, fmaf(pair.x, pair.x, squares));
  }
  const float scale = gain * rsqrt_approx(butterfly_sum<kGdnRowLanes / 2>(squares) + 1e-6f);
#pragma unroll
  for (int i = 0; i < kLaneQuads; ++i) {
    const float2 low = to_floats(stored.pair(2 * i)), high = to_floats(stored.pair(2 * i + 1));
    staged[i][lane] = {low.x * scale, low.y * scale, high.x * scale, high.y * scale};
  }
}

struct LaneVector {
  float4 quads[kLaneQuads];

  __device__ __forceinline__ static LaneVector load(const StagedVector& staged, int lane) {
    return {{staged[0][lane], staged[1][lane], staged[2][lane], staged[3][lane]}};
  }

  __device__ __forceinline__ float dot(const LaneVector& other) const {
    float4 sum = {};
#pragma unroll
    for (int i = 0; i < kLaneQuads; ++i) {
      const float4 a = quads[i], b = other.quads[i];
      sum = {fmaf(a.x, b.x, sum.x), fmaf(a.y, b.y, sum.y), fmaf(a.z, b.z, sum.z),
             fmaf(a.w, b.w, sum.w)};
    }
    return (sum.x + sum.y) + (sum.z + sum.w);
  }
};

extern "C" __global__ __launch_bounds__(kGdnBlockRows* kGdnRowLanes) void gdn_prefill(
    GdnPrefillArgs args) {
  __shared__ StagedVector queries[kGdnBlockRows], keys[kGdnBlockRows];
  __shared__ float2 gates[kGdnBlockRows];  // decay and rate
  __shared__ __align__(8) float values[kGdnBlockRows][kGdnBlockRows];
  // [token][row][lane]. Lanes are added after the tokens, off the chain from each to the next.
  __shared__ __align__(16) float outputs[kGdnBlockRows][kGdnBlockRows][kGdnRowLanes];
  // `team` is a row of the state while it advances, and a token while tokens are staged.
  const int lane = threadIdx.x % kGdnRowLanes, team = threadIdx.x / kGdnRowLanes;
  const int first_row = blockIdx.x * kGdnBlockRows, rows = args.heads * args.value_size;
  const int head = first_row / args.value_size, key_head = head / (args.heads / args.key_heads);
  const int begin = max(__ldg(args.starts + blockIdx.y), 0);
  const int end = min(__ldg(args.starts + blockIdx.y + 1), args.tokens);
  if (begin >= end) return;

  const auto pair_index = [&](size_t token) { return (token * rows + first_row) / 2 + lane; };
  const auto load = [&](int start) {
    const size_t token = min(start + team, end - 1);
    const size_t group = (token * args.key_heads + key_head) * kGdnRowLanes + lane;
    return TokenShare{HalfGroup::load(args.queries, group), HalfGroup::load(args.keys, group),
                      __ldg(static_cast<const unsigned*>(args.values) + pair_index(token)),
                      __ldg(args.log_decays + token * args.heads + head),
                      __ldg(static_cast<const Bits16*>(args.rates) + token * args.heads + head)};
  };
  TokenShare share = load(begin);
  LaneVector& stored = reinterpret_cast<LaneVector*>(
      args.states)[(size_t(blockIdx.y) * rows + first_row + team) * kGdnRowLanes + lane];
  LaneVector state = stored;

#pragma unroll 1
  for (int start = begin; start < end; start += kGdnBlockRows) {
    stage_normalized(queries[team], share.query, rsqrtf(kGdnKeySize), lane);
    stage_normalized(keys[team], share.key, 1.0f, lane);
    reinterpret_cast<float2*>(values[team])[lane] = to_floats(share.values);
    if (lane == 0) gates[team] = {expf(share.log_decay), from_bits<Fp16>(share.rate)};
    __syncthreads();
    share = load(start + kGdnBlockRows);

    const int count = min(kGdnBlockRows, end - start);
    LaneVector next_key = LaneVector::load(keys[0], lane);
#pragma unroll 2
    for (int token = 0; token < count; ++token) {
      const LaneVector key = next_key, query = LaneVector::load(queries[token], lane);
      const float decay = gates[token].x, rate = gates[token].y, value = values[token][team];
      const float recalled = decay * butterfly_sum<kGdnRowLanes / 2>(state.dot(key));
      next_key = LaneVector::load(keys[(token + 1) % kGdnBlockRows], lane);
      const float surprise = (value - recalled) * rate;
#pragma unroll
      for (int i = 0; i < kLaneQuads; ++i) {
        const float4 k = key.quads[i], old = state.quads[i];
        state.quads[i] = {fmaf(surprise, k.x, decay * old.x), fmaf(surprise, k.y, decay * old.y),
                          fmaf(surprise, k.z, decay * old.z), fmaf(surprise, k.w, decay * old.w)};
      }
      outputs[token][team][lane] = state.dot(query);
    }
    __syncthreads();
    const auto output = [&](int row) {
      const float4* parts = reinterpret_cast<const float4*>(outputs[team][row]);
      const float4 a = parts[0], b = parts[1];
      return ((a.x + a.y) + (a.z + a.w)) + ((b.x + b.y) + (b.z + b.w));
    };
    if (team < count) {
      static_cast<unsigned*>(args.out)[pair_index(start + team)] =
          Fp16::narrow(output(2 * lane), output(2 * lane + 1));
    }
  }
  stored = state;
}
