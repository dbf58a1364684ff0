// The largest value in each part of each row, or NaN if it has one.
#include "common/units.cuh"
#include "common/warp.h"
#include "sm70/row_maxima.h"

__device__ __forceinline__ float larger(float a, float b) { return a != a || a > b ? a : b; }

extern "C" __global__ __launch_bounds__(kMaximaThreads) void row_maxima(RowMaximaArgs args) {
  constexpr int kInFlight = 8;
  __shared__ float partials[kMaximaThreads / kWarpSize];
  const uint4* row = static_cast<const uint4*>(args.rows) + blockIdx.x * args.stride;
  const int step = gridDim.y * kMaximaThreads;
  float largest = __uint_as_float(0xff800000u);
#pragma unroll 1
  for (int first = blockIdx.y * kMaximaThreads + threadIdx.x; first < args.units;
       first += kInFlight * step) {
    uint4 units[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      units[i] = load_unit(row, first + i * step < args.units ? first + i * step : first);
    }
#pragma unroll
    for (const uint4& unit : units) {
#pragma unroll
      for (int i = 0; i < kUnitValues; ++i) largest = larger(largest, value_of<Fp16>(unit, i));
    }
  }
#pragma unroll
  for (int mask = kWarpSize / 2; mask > 0; mask /= 2) {
    largest = larger(largest, __shfl_xor_sync(kAllLanes, largest, mask));
  }
  if (threadIdx.x % kWarpSize == 0) partials[threadIdx.x / kWarpSize] = largest;
  __syncthreads();
  if (threadIdx.x) return;
#pragma unroll
  for (const float partial : partials) largest = larger(largest, partial);
  args.maxima[blockIdx.x * gridDim.y + blockIdx.y] = largest;
}
