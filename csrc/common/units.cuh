// FP16 and BF16 behind one interface, a value or a unit at a time.
#pragma once

#include <cuda_bf16.h>

#include "common/half_pairs.cuh"
#include "common/units.h"

using Bits16 = unsigned short;

struct Fp16 {
  __device__ __forceinline__ static float2 widen(unsigned pair) { return to_floats(pair); }
  __device__ __forceinline__ static unsigned narrow(float low, float high) {
    return as_word(__floats2half2_rn(low, high));
  }
};

struct Bf16 {
  __device__ __forceinline__ static float2 widen(unsigned pair) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
  }
  __device__ __forceinline__ static unsigned narrow(float low, float high) {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const unsigned&>(pair);
  }
};

template <class Type>
__device__ __forceinline__ Bits16 to_bits(float value) {
  return Type::narrow(value, 0.0f);
}

template <class Type>
__device__ __forceinline__ float from_bits(Bits16 bits) {
  return Type::widen(bits).x;
}

template <class Type>
__device__ __forceinline__ float rounded(float value) {
  return from_bits<Type>(to_bits<Type>(value));
}

// `index` must be known at compile time.
template <class Type>
__device__ __forceinline__ float value_of(const uint4& unit, int index) {
  const float2 pair = Type::widen(word_of(unit, index / 2));
  return index % 2 ? pair.y : pair.x;
}

// The unit whose value number i is value(i), rounded.
template <class Type, class Value>
__device__ __forceinline__ uint4 make_unit(Value value) {
  return {Type::narrow(value(0), value(1)), Type::narrow(value(2), value(3)),
          Type::narrow(value(4), value(5)), Type::narrow(value(6), value(7))};
}

// sum + a . b, by FMA in index order.
template <class Type>
__device__ __forceinline__ float add_dot(float sum, const uint4& a, const uint4& b) {
#pragma unroll
  for (int i = 0; i < kUnitValues; ++i) sum = fmaf(value_of<Type>(a, i), value_of<Type>(b, i), sum);
  return sum;
}

__device__ __forceinline__ uint4 load_unit(const void* values, int unit) {
  return __ldg(static_cast<const uint4*>(values) + unit);
}

// One 16-byte store if `values` is aligned for it, else eight scalar ones.
__device__ __forceinline__ void store_unit(void* values, int unit, const uint4& bits) {
  if (reinterpret_cast<size_t>(values) % sizeof(uint4) == 0) {
    static_cast<uint4*>(values)[unit] = bits;
    return;
  }
#pragma unroll
  for (int i = 0; i < kUnitValues; ++i) {
    static_cast<Bits16*>(values)[unit * kUnitValues + i] = word_of(bits, i / 2) >> i % 2 * 16;
  }
}
