// The instructions that kernels write in asm statements, from the PTX manual. build.py turns
// `ld.global.v2.u32 {%0, %1}, [%2];` into `ld_u32({&a, &b}, address)`.
//
// The approximate ones are exact here, so their last bits differ from a GPU's.
#pragma once

#include <math.h>
#include <time.h>

#include "scheduler.h"

namespace ptx {

using emulator::Site;

template <class Word, int kCount>
inline void ld(Word* const (&to)[kCount], const void* address, Site site) {
  emulator::check_global(address, sizeof(Word[kCount]), site);
#pragma GCC unroll 4
  for (int i = 0; i < kCount; ++i) *to[i] = static_cast<const Word*>(address)[i];
}

template <int kCount>
inline void ld_u32(unsigned* const (&to)[kCount], const void* address, Site site = {}) {
  ld(to, address, site);
}

inline void ld_u32(unsigned& to, const void* address, Site site = {}) { ld({&to}, address, site); }

inline void ld_u16(unsigned short& to, const void* address, Site site = {}) {
  ld({&to}, address, site);
}

inline void ld_volatile_u64(unsigned long long* const (&to)[2], const void* address,
                            Site site = {}) {
  emulator::poll();
  ld(to, address, site);
}

inline void st_volatile_u64(void* address, const unsigned long long (&from)[2], Site site = {}) {
  emulator::check_global(address, sizeof(from), site);
  __builtin_memcpy(address, from, sizeof(from));
}

inline void mov_u64(unsigned long long& to, unsigned long long from) { to = from; }

// Only a thread that waits looks at the clock. On CPU time, a busy machine makes no rank late.
inline unsigned long long globaltimer() {
  emulator::pause();
  timespec now;
  clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &now);
  return now.tv_sec * 1000000000ull + now.tv_nsec;
}

// Each nibble of c picks a byte of b and a. Its top bit asks for that byte's sign, eight times.
inline void prmt_b32(unsigned& d, unsigned a, unsigned b, unsigned c) {
  d = 0;
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i, c >>= 4) {
    const signed char byte = (1ull * b << 32 | a) >> (c & 7) * 8;
    d |= ((c & 8 ? byte >> 7 : byte) & 0xffu) << 8 * i;
  }
}

// The table is the function's value at a = 0xf0, b = 0xcc and c = 0xaa.
inline void lop3_b32(unsigned& d, unsigned a, unsigned b, unsigned c, int table) {
  d = 0;
#pragma GCC unroll 8
  for (int row = 0; row < 8; ++row) {
    if (table >> row & 1) d |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  }
}

inline float flushed(float value) { return fabsf(value) < 0x1p-126f ? copysignf(0, value) : value; }

inline void rsqrt_approx_ftz_f32(float& d, float a) { d = 1 / sqrtf(flushed(a)); }
inline void ex2_approx_f32(float& d, float a) { d = exp2f(a); }
inline void ex2_approx_ftz_f32(float& d, float a) { d = flushed(exp2f(flushed(a))); }
inline void div_full_f32(float& d, float a, float b) { d = a / b; }

inline void mma(emulator::Collective* layout, float* const (&d)[8], const unsigned* a,
                const unsigned* b, float (&c)[8], Site site) {
  emulator::Mma fragments{a, b, c};
  emulator::sync_warp(layout, ~0u, &fragments, site);
#pragma GCC unroll 8
  for (int i = 0; i < 8; ++i) *d[i] = c[i];
}

inline void mma_m8n8k4_row_col_f32_f16_f16_f32(float* const (&d)[8], const unsigned (&a)[2],
                                               const unsigned (&b)[2], float (&&c)[8],
                                               Site site = {}) {
  mma(emulator::mma_row_col, d, a, b, c, site);
}

inline void mma_m8n8k4_row_row_f32_f16_f16_f32(float* const (&d)[8], const unsigned (&a)[2],
                                               const unsigned (&b)[2], float (&&c)[8],
                                               Site site = {}) {
  mma(emulator::mma_row_row, d, a, b, c, site);
}

}  // namespace ptx
