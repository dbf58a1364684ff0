// Top-k and top-p without a sort: a block finds a row's lowest surviving logit, bit by bit.
#include "common/reductions.cuh"
#include "sm70/top_k_top_p.h"

#define MINUS_INFINITY __uint_as_float(0xff800000u)

template <class Combine>
__device__ __forceinline__ float over_block(float value, Combine combine) {
  __shared__ float partials[kWarpSize];
  const auto over_warp = [&] {
#pragma unroll
    for (int mask = kWarpSize / 2; mask > 0; mask /= 2) {
      value = combine(value, __shfl_xor_sync(kAllLanes, value, mask));
    }
  };
  over_warp();
  __syncthreads();  // the last call's partials have been read
  if (threadIdx.x % kWarpSize == 0) partials[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  value = partials[threadIdx.x % kWarpSize];
  over_warp();
  return value;
}

// A thread's share of the row.
struct Share {
  float* row;
  int vocabulary;

  template <class Visit>
  __device__ __forceinline__ void each(Visit visit) const {
    constexpr int kInFlight = 16;
#pragma unroll 1
    for (int first = threadIdx.x; first < vocabulary; first += kInFlight * kTopKTopPThreads) {
      float logits[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int at = first + i * kTopKTopPThreads;
        logits[i] = at < vocabulary ? row[at] : MINUS_INFINITY;
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) visit(logits[i], first + i * kTopKTopPThreads);
    }
  }
};

// The largest of a share, in falling order. All but always they hold its survivors.
struct Leaders {
  static constexpr int kCount = 5;
  float logits[kCount];

  __device__ __forceinline__ explicit Leaders(const Share& share) {
#pragma unroll
    for (float& leader : logits) leader = MINUS_INFINITY;
    share.each([&](float logit, int) {
      logit = fmaxf(logit, MINUS_INFINITY);  // a NaN would double each leader
#pragma unroll
      for (float& leader : logits) {
        const float lower = fminf(leader, logit);
        leader = fmaxf(leader, logit);
        logit = lower;
      }
    });
  }

  template <class Visit>
  __device__ __forceinline__ void each(Visit visit) const {
#pragma unroll
    for (const float leader : logits) visit(leader, 0);
  }

  // Whether, in any thread, a logit that is no leader could reach `cut`.
  __device__ __forceinline__ bool may_miss(float cut) const {
    return __syncthreads_or(logits[kCount - 1] >= cut && logits[kCount - 1] > MINUS_INFINITY);
  }
};

template <class Logits, class Weigh>
__device__ __forceinline__ float weight_from(const Logits& logits, float cut, Weigh weigh) {
  float sum = 0.0f;
  logits.each([&](float logit, int) { sum += logit >= cut ? weigh(logit) : 0.0f; });
  return over_block(sum, [](float a, float b) { return a + b; });
}

// The highest cut from which the logits weigh at least `target`.
template <class Logits, class Weigh>
__device__ __forceinline__ float highest_cut(const Logits& logits, float target, Weigh weigh) {
  constexpr unsigned kSign = 1u << 31;
  const auto of_rank = [](unsigned rank) {
    return __uint_as_float(rank & kSign ? rank ^ kSign : ~rank);
  };
  unsigned rank = 0;  // among all floats
#pragma unroll 1
  for (unsigned bit = kSign; bit; bit /= 2) {
    if (weight_from(logits, of_rank(rank | bit), weigh) >= target) rank |= bit;
  }
  return fmaxf(of_rank(rank), MINUS_INFINITY);
}

template <class Weigh>
__device__ __forceinline__ float search(const Leaders& leaders, const Share& share, float target,
                                        Weigh weigh) {
  const float cut = highest_cut(leaders, target, weigh);
  return leaders.may_miss(cut) ? highest_cut(share, target, weigh) : cut;
}

extern "C" __global__ __launch_bounds__(kTopKTopPThreads) void top_k_top_p(TopKTopPArgs args) {
  const Share share{args.logits + size_t(blockIdx.x) * args.vocabulary, args.vocabulary};
  const int top_k = args.top_k ? args.top_k[blockIdx.x] : args.vocabulary;
  const float top_p = args.top_p ? args.top_p[blockIdx.x] : 1.0f;
  if (top_k >= args.vocabulary && top_p >= 1.0f) return;

  const Leaders leaders(share);
  const float largest = over_block(leaders.logits[0], [](float a, float b) { return fmaxf(a, b); });
  float cut = MINUS_INFINITY;
  if (top_k < args.vocabulary) cut = search(leaders, share, top_k, [](float) { return 1.0f; });
  if (top_p < 1.0f) {
    const auto mass = [&](float logit) { return __expf(logit - largest); };
    const float total =
        leaders.may_miss(cut) ? weight_from(share, cut, mass) : weight_from(leaders, cut, mass);
    cut = fmaxf(cut, search(leaders, share, top_p * total, mass));
  }
  cut = fminf(cut, largest);
  share.each([&](float logit, int at) {
    if (logit < cut && at < args.vocabulary) share.row[at] = MINUS_INFINITY;
  });
}
