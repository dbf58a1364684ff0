// The instructions of a whole warp, from the PTX manual.
#include <cstring>
#include <stdexcept>

#include "scheduler.h"

namespace emulator {
namespace {

using Floats4 = float __attribute__((vector_size(16)));
using Floats8 = float __attribute__((vector_size(32)));
using Halves8 = short __attribute__((vector_size(16)));

Floats4 widen(const unsigned* fragment) {
  Halves8 halves = {};
  std::memcpy(&halves, fragment, 2 * sizeof(unsigned));
  return __builtin_ia32_vcvtph2ps(halves);
}

// "Matrix Fragments for mma.m8n8k4 with .f16 floating point type". A warp computes four products.
// Product p is that of lanes 4p to 4p + 3, the low group, and of the lanes 16 above, the high one.
// The manual leaves the order and the rounding of the sum open.
template <bool kRowMajorB>
void mma_m8n8k4(void* const (&lanes)[kLanes]) {
  for (void* const lane : lanes) {
    if (!lane) throw std::runtime_error("a warp runs mma.sync.aligned without all of its lanes");
  }
  for (int product = 0; product < 4; ++product) {
    const auto for_each_lane = [&](auto visit) {
#pragma GCC unroll 8
      for (int at = 0; at < 8; ++at) {
        const int lane = at % 4, high = at / 4 * 4;
        visit(*static_cast<Mma*>(lanes[4 * product + lane + 4 * high]), lane, high);
      }
    };
    Floats4 a[8];
    Floats8 b[4], ab[8];
    for_each_lane([&](const Mma& own, int lane, int high) {
      a[lane + high] = widen(own.a);
      const Floats4 values = widen(own.b);
      for (int i = 0; i < 4; ++i) {
        if (kRowMajorB) {
          b[lane][i + high] = values[i];
        } else {
          b[i][lane + high] = values[i];
        }
      }
    });
    for (int row = 0; row < 8; ++row) {
      ab[row] = a[row][0] * b[0] + a[row][1] * b[1] + a[row][2] * b[2] + a[row][3] * b[3];
    }
    for_each_lane([&](const Mma& own, int lane, int high) {
      for (int i = 0; i < 8; ++i) {
        own.c[i] += ab[(lane & 1) + (i & 2) + high][(i & 4) + (lane & 2) + (i & 1)];
      }
    });
  }
}

}  // namespace

void mma_row_col(void* const (&lanes)[kLanes]) { mma_m8n8k4<false>(lanes); }
void mma_row_row(void* const (&lanes)[kLanes]) { mma_m8n8k4<true>(lanes); }

// What an absent lane gives is undefined, so it is poison.
void shuffle(void* const (&lanes)[kLanes]) {
  for (void* const lane : lanes) {
    if (Shuffle* const own = static_cast<Shuffle*>(lane)) {
      const Shuffle* const source = static_cast<Shuffle*>(lanes[own->source]);
      own->result = source ? source->value : ~0ull;
    }
  }
}

void vote(void* const (&lanes)[kLanes]) {
  unsigned ballot = 0;
  for (int lane = 0; lane < kLanes; ++lane) {
    ballot |= unsigned(lanes[lane] && static_cast<Vote*>(lanes[lane])->predicate) << lane;
  }
  for (void* const lane : lanes) {
    if (lane) static_cast<Vote*>(lane)->ballot = ballot;
  }
}

}  // namespace emulator
