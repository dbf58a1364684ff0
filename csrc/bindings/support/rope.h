// The arguments of a head's norm and RoPE.
#pragma once

#include <tuple>

#include "bindings/support/tensor.h"
#include "sm70/rotary.h"

// The norms' weights for queries and keys, and epsilon.
using HeadNormCapsules = std::tuple<py::capsule, py::capsule, float>;
// Positions, the axis of each frequency, and the table of cosines and sines.
using RotationCapsules = std::tuple<py::capsule, py::capsule, py::capsule>;

inline Rope read_rope(const RotationCapsules& capsules, int64_t tokens, int head_size,
                      TensorList& kept) {
  const Tensor& positions = kept.add(Tensor(std::get<0>(capsules), "positions", kInt64, {3, tokens},
                                            8, Tensor::Layout::kAnyFirstStride));
  const Tensor& axes =
      kept.add(Tensor(std::get<1>(capsules), "axes", kUint8, {Tensor::kAnySize}, 8));
  if (axes.size(0) % kUnitValues || 2 * axes.size(0) > head_size) {
    axes.refuse("be a multiple of 8, and at most half a head");
  }
  const Tensor& table = kept.add(
      Tensor(std::get<2>(capsules), "table", kFloat16, {Tensor::kAnySize, 2 * axes.size(0)}));
  return {static_cast<const long long*>(positions.data()),
          positions.first_stride(),
          static_cast<const unsigned char*>(axes.data()),
          table.data(),
          int(axes.size(0)),
          int(table.size(0))};
}
