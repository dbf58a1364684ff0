// A packed weight to row-major FP16, for cuBLAS. A thread writes one quad.
#pragma once

#include "common/quads.cuh"
#include "sm70/linear.h"

template <class Quad>
__device__ __forceinline__ void dequantize(const DequantizeArgs& args) {
  const PackedWeight& weight = args.weight;
  const int index = blockIdx.x * kDequantizeThreads + threadIdx.x;
  const int quad_index = index / weight.groups, group = index % weight.groups;
  if (quad_index * kQuadRows >= weight.rows) return;
  Quad quad;
  quad.load(weight, quad_index, group);

#pragma unroll
  for (int row_in_quad = 0; row_in_quad < kQuadRows; ++row_in_quad) {
    const int row = quad_index * kQuadRows + row_in_quad;
    if (row >= weight.rows) return;
    float scale = __ldg(weight.row_scales + row) * Quad::kScaledUndo;
    if constexpr (Quad::kHasBlockScale) scale *= quad.block_scale;
    const auto pair = [&](int i) {
      const float2 values = to_floats(quad.scaled_pair(row_in_quad, i));
      return as_word(__floats2half2_rn(values.x * scale, values.y * scale));
    };
    uint4* out = static_cast<uint4*>(args.out) + 2 * (size_t(row) * weight.groups + group);
    out[0] = {pair(0), pair(1), pair(2), pair(3)};
    out[1] = {pair(4), pair(5), pair(6), pair(7)};
  }
}
