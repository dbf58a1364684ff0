// Two FP16 values in one 32-bit word, the lower K index in the low half.
#pragma once

#include <cuda_fp16.h>

#include "common/ptx.cuh"

__device__ __forceinline__ __half2 as_half2(unsigned pair) {
  return reinterpret_cast<const __half2&>(pair);
}

__device__ __forceinline__ unsigned as_word(__half2 pair) {
  return reinterpret_cast<const unsigned&>(pair);
}

__device__ __forceinline__ float2 to_floats(unsigned pair) {
  return __half22float2(as_half2(pair));
}

// `index` must be known at compile time, or the vector moves to the stack.
__device__ __forceinline__ unsigned word_of(const uint4& words, int index) {
  return index == 0 ? words.x : index == 1 ? words.y : index == 2 ? words.z : words.w;
}

// Sixteen consecutive FP16 values.
struct HalfGroup {
  static constexpr int kPairs = 8;
  uint4 low, high;

  __device__ __forceinline__ static HalfGroup load(const void* values, size_t group) {
    const uint4* address = static_cast<const uint4*>(values) + 2 * group;
    return {__ldg(address), __ldg(address + 1)};
  }

  __device__ __forceinline__ static HalfGroup early(const void* values, size_t group) {
    const uint4* address = static_cast<const uint4*>(values) + 2 * group;
    return {load_early(address), load_early(address + 1)};
  }

  __device__ __forceinline__ unsigned pair(int index) const {
    return word_of(index < 4 ? low : high, index % 4);
  }
};
