// What kernels take from CUDA's header of this name.
#pragma once

struct alignas(4) __nv_bfloat162 {
  unsigned short x, y;
};

namespace emulator {

inline unsigned short to_bfloat16(float value) {
  const unsigned bits = __float_as_uint(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

}  // namespace emulator

inline __nv_bfloat162 __floats2bfloat162_rn(float x, float y) {
  return {emulator::to_bfloat16(x), emulator::to_bfloat16(y)};
}
