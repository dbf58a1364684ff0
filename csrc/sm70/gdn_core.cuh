// A GDN layer between its projections: convolution and recurrence apart, or fused with the norm.
#include "sm70/gdn/recurrence.cuh"
#include "sm70/gdn/replay.cuh"
#include "sm70/gdn/step.cuh"

#define KERNEL(name, threads, ...)                                       \
  extern "C" __global__ __launch_bounds__(threads) void gdn_core_##name( \
      const __grid_constant__ GdnArgs args) {                            \
    __VA_ARGS__(args);                                                   \
  }

KERNEL(convolve, kConvolutionThreads, convolve)
KERNEL(recur_float32, kGdnBlockRows* kGdnRowLanes, recur<float4>)
KERNEL(recur_float16, kGdnBlockRows* kGdnRowLanes, recur<uint2>)
KERNEL(step_float32, kStepThreads, step<float4, 1, 1>)
KERNEL(step_float16, kStepThreads, step<uint2, 1, 1>)
KERNEL(drafts_float32, kStepThreads / kDraftBlocks, step<float4, kShortStepTokens, kDraftBlocks>)
KERNEL(drafts_float16, kStepThreads / kDraftBlocks, step<uint2, kShortStepTokens, kDraftBlocks>)
KERNEL(long_drafts_float32, kStepThreads / kDraftBlocks, step<float4, kStepMaxTokens, kDraftBlocks>)
KERNEL(long_drafts_float16, kStepThreads / kDraftBlocks, step<uint2, kStepMaxTokens, kDraftBlocks>)

#define REPLAY_KERNEL(type, Stored)                                                                \
  extern "C" __global__ __launch_bounds__(                                                         \
      kReplayThreads, 3) void gdn_core_replay_##type(const __grid_constant__ GdnReplayArgs args) { \
    replay<Stored>(args);                                                                          \
  }

REPLAY_KERNEL(float32, float4)
REPLAY_KERNEL(float16, uint2)
