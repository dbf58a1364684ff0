// What kernels take from CUDA's header of this name. A NaN that it makes is 0x7fff, as on a GPU.
#pragma once

struct __half {
  unsigned short bits;
};

struct alignas(4) __half2 {
  __half2() = default;
  __half2(__half x, __half y) : x(x), y(y) {}
  __half x, y;
};

namespace emulator {

using Floats4 = float __attribute__((vector_size(16)));
using Words4 = unsigned __attribute__((vector_size(16)));
using Halves8 = short __attribute__((vector_size(16)));

}  // namespace emulator

inline __half __float2half(float value) {
  if (value != value) return {0x7fff};
  return {static_cast<unsigned short>(__builtin_ia32_vcvtps2ph(emulator::Floats4{value}, 0)[0])};
}

inline float2 __half22float2(__half2 pair) {
  const emulator::Words4 words = {emulator::bit_cast<unsigned>(pair)};
  const emulator::Floats4 values = __builtin_ia32_vcvtph2ps(emulator::Halves8(words));
  return {values[0], values[1]};
}

inline float __half2float(__half value) { return __half22float2({value, value}).x; }
inline __half2 __floats2half2_rn(float x, float y) { return {__float2half(x), __float2half(y)}; }
inline __half2 __float2half2_rn(float value) { return __floats2half2_rn(value, value); }
inline __half2 __low2half2(__half2 pair) { return {pair.x, pair.x}; }
inline __half2 __high2half2(__half2 pair) { return {pair.y, pair.y}; }

// FP32 has over twice FP16's digits, so one operation in it rounds to the same FP16 value.
#define PAIRWISE(name, operation)                            \
  inline __half2 name(__half2 left, __half2 right) {         \
    const float2 a = __half22float2(left), b = __half22float2(right); \
    return __floats2half2_rn(a.x operation b.x, a.y operation b.y);   \
  }
PAIRWISE(__hadd2, +)
PAIRWISE(__hsub2, -)
PAIRWISE(__hmul2, *)
#undef PAIRWISE

// Rounding to odd on the way through FP32 keeps the result rounded once.
inline __half __hfma(__half a, __half b, __half c) {
  const float product = __half2float(a) * __half2float(b), addend = __half2float(c);
  const float sum = product + addend, taken = sum - product;
  const float lost = (product - (sum - taken)) + (addend - taken);
  const bool is_settled = lost == 0 || lost != lost || __float_as_uint(sum) & 1;
  return __float2half(is_settled ? sum : nextafterf(sum, copysignf(INFINITY, lost)));
}

inline __half2 __hfma2(__half2 a, __half2 b, __half2 c) {
  return {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)};
}
