// What CUDA C++ gives every kernel.
#pragma once

#include "ptx.h"

#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_assume(condition)

#define threadIdx (emulator::place->thread)
#define blockIdx (emulator::place->block)
#define blockDim (emulator::place->block_size)
#define gridDim (emulator::place->grid_size)

#define VECTORS(name, Type)                    \
  struct alignas(2 * sizeof(Type)) name##2 {   \
    Type x, y;                                 \
  };                                           \
  struct alignas(4 * sizeof(Type)) name##4 {   \
    Type x, y, z, w;                           \
  };
VECTORS(int, int)
VECTORS(uint, unsigned)
VECTORS(float, float)
#undef VECTORS

namespace emulator {

template <class To, class From>
inline To bit_cast(From from) {
  return __builtin_bit_cast(To, from);
}

template <class Argument>
inline void call(void (*kernel)(Argument), const void* argument) {
  kernel(*static_cast<const Argument*>(argument));
}

inline int lane() {
  return (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) % kLanes;
}

// shfl.sync: a lane that would read beyond its segment of `width` keeps its own value.
template <class Value>
Value shuffle_from(unsigned mask, Value value, int source, bool is_in_range, Site site) {
  Shuffle own{0, 0, is_in_range ? source : lane()};
  __builtin_memcpy(&own.value, &value, sizeof(value));
  sync_warp(shuffle, mask, &own, site);
  __builtin_memcpy(&value, &own.result, sizeof(value));
  return value;
}

}  // namespace emulator

template <class Value>
Value __shfl_sync(unsigned mask, Value value, int source, int width = 32, ptx::Site site = {}) {
  const int first = emulator::lane() & -width;
  return emulator::shuffle_from(mask, value, first | (source & (width - 1)), true, site);
}

template <class Value>
Value __shfl_xor_sync(unsigned mask, Value value, int bits, int width = 32, ptx::Site site = {}) {
  const int lane = emulator::lane(), source = lane ^ (bits & 31);
  return emulator::shuffle_from(mask, value, source, source <= (lane | (width - 1)), site);
}

template <class Value>
Value __shfl_up_sync(unsigned mask, Value value, int delta, int width = 32, ptx::Site site = {}) {
  const int lane = emulator::lane(), source = lane - (delta & 31);
  return emulator::shuffle_from(mask, value, source, source >= (lane & -width), site);
}

inline unsigned __ballot_sync(unsigned mask, bool predicate, ptx::Site site = {}) {
  emulator::Vote own{predicate, 0};
  emulator::sync_warp(emulator::vote, mask, &own, site);
  return own.ballot;
}

inline bool __any_sync(unsigned mask, bool predicate, ptx::Site site = {}) {
  return __ballot_sync(mask, predicate, site);
}

inline void __syncwarp(unsigned mask = ~0u, ptx::Site site = {}) { __ballot_sync(mask, 0, site); }

inline void __syncthreads(ptx::Site site = {}) { emulator::sync_block(false, site); }
inline bool __syncthreads_or(bool is, ptx::Site site = {}) {
  return emulator::sync_block(is, site);
}
inline bool __syncthreads_and(bool is, ptx::Site site = {}) { return !__syncthreads_or(!is, site); }

// One thread runs at a time, so all accesses are atomic and in order.
inline void __threadfence() {}
inline void __threadfence_system() {}

template <class Value, class Addend>
Value atomicAdd(Value* address, Addend addend) {
  const Value old = *address;
  return *address += addend, old;
}

inline unsigned atomicMax(unsigned* address, unsigned value) {
  const unsigned old = *address;
  return *address = old > value ? old : value, old;
}

inline unsigned atomicInc(unsigned* address, unsigned last) {
  const unsigned old = *address;
  return *address = old >= last ? 0 : old + 1, old;
}

template <class Value>
inline Value __ldg(const Value* address, ptx::Site site = {}) {
  emulator::check_global(address, sizeof(Value), site);
  return *address;
}
#define __ldcg __ldg

template <class Value>
inline void __stwb(Value* address, Value value, ptx::Site site = {}) {
  emulator::check_global(address, sizeof(Value), site);
  *address = value;
}

// Of integers. As in CUDA, a signed and an unsigned one compare as unsigned.
template <class A, class B>
inline auto min(A a, B b) -> decltype(a | b) {
  return a < b ? a : b;
}

template <class A, class B>
inline auto max(A a, B b) -> decltype(a | b) {
  return a > b ? a : b;
}

inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline unsigned __umulhi(unsigned a, unsigned b) { return 1ull * a * b >> 32; }

inline int __dp4a(int a, int b, int sum) {
  for (int at = 0; at < 32; at += 8) sum += (signed char)(a >> at) * (signed char)(b >> at);
  return sum;
}

inline unsigned __byte_perm(unsigned a, unsigned b, unsigned selector) {
  return ptx::prmt_b32(a, a, b, selector & 0x7777), a;
}

inline float __uint_as_float(unsigned bits) { return emulator::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float value) { return emulator::bit_cast<unsigned>(value); }

inline int __float2int_rn(float value) {
  return value != value ? 0 : value >= 0x1p31f ? ~0u >> 1 : int(rintf(fmaxf(value, -0x1p31f)));
}

inline unsigned __float2uint_rn(float value) {
  return value >= 0x1p32f ? ~0u : value > 0 ? unsigned(rintf(value)) : 0;
}

#define __expf(value) exp2f((value) * float(M_LOG2E))  // glibc declares this name
inline float __fdividef(float a, float b) { return a / b; }
inline float __frcp_rn(float value) { return 1 / value; }
inline float rsqrtf(float value) { return 1 / sqrtf(value); }
