// Eight consecutive values of a row in FP32, whatever their type in memory.
#pragma once

#include "common/ptx.cuh"
#include "common/units.cuh"

struct Values {
  float at[kUnitValues];

  template <class Value>
  __device__ __forceinline__ static Values of(Value value) {
    return {{value(0), value(1), value(2), value(3), value(4), value(5), value(6), value(7)}};
  }
};

// The compiler may repeat or move a read-only load at will, even above the wait for the kernel that
// writes its data. A `fresh` one stays where it is.
__device__ __forceinline__ uint4 load_bytes(const void* address, bool fresh) {
  return fresh ? load_volatile(address) : load_unit(address, 0);
}

// `index` counts values, and is a multiple of eight.
template <class Type>
struct Memory16 {
  __device__ __forceinline__ static Values load(const void* base, long long index,
                                                bool fresh = false) {
    const uint4 unit = load_bytes(static_cast<const Bits16*>(base) + index, fresh);
    return Values::of([&](int i) { return value_of<Type>(unit, i); });
  }
  __device__ __forceinline__ static void store(void* base, long long index, const Values& values) {
    // The intrinsic keeps it one store, which an assignment does not always stay.
    __stwb(reinterpret_cast<uint4*>(static_cast<Bits16*>(base) + index),
           make_unit<Type>([&](int i) { return values.at[i]; }));
  }
  __device__ __forceinline__ static float round(float value) { return rounded<Type>(value); }
};

struct Memory32 {
  __device__ __forceinline__ static Values load(const void* base, long long index,
                                                bool fresh = false) {
    const float* values = static_cast<const float*>(base) + index;
    const uint4 halves[] = {load_bytes(values, fresh), load_bytes(values + 4, fresh)};
    return Values::of([&](int i) { return __uint_as_float(word_of(halves[i / 4], i % 4)); });
  }
  __device__ __forceinline__ static void store(void* base, long long index, const Values& values) {
    float4* halves = reinterpret_cast<float4*>(static_cast<float*>(base) + index);
    const float* at = values.at;
    __stwb(halves, float4{at[0], at[1], at[2], at[3]});
    __stwb(halves + 1, float4{at[4], at[5], at[6], at[7]});
  }
  __device__ __forceinline__ static float round(float value) { return value; }
};
