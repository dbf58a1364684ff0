// From scores to softmax weights that FP16 holds well.
#pragma once

#include "common/activations.cuh"

constexpr float kLowestBase = -1e30f;
constexpr float kNoScore = 2 * kLowestBase;  // of a key that a query may not see

__device__ __forceinline__ float largest(const float4& scores) {
  return fmaxf(fmaxf(scores.x, scores.y), fmaxf(scores.z, scores.w));
}

// The `top` score weighs 2^14, so that small weights stay above FP16's subnormals.
__device__ __forceinline__ float4 weights_of(const float4& scores, float top, float scale) {
  const auto weight = [&](float score) { return exp2_flushing(fmaf(score - top, scale, 14.0f)); };
  return {weight(scores.x), weight(scores.y), weight(scores.z), weight(scores.w)};
}
