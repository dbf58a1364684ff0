// A packed weight argument, and the launch shape of the kernels that multiply one token by it.
#pragma once

#include <optional>
#include <tuple>

#include "bindings/support/formats.h"
#include "bindings/support/tensor.h"
#include "sm70/linear.h"

// Format name, codes, group scales, row scales, the inputs that share a group scale, zero points.
using WeightCapsules = std::tuple<std::string, py::capsule, std::optional<py::capsule>, py::capsule,
                                  int64_t, std::optional<py::capsule>>;

class Weight {
 public:
  // Requires each tensor to have the size that the format gives it for `columns` inputs.
  Weight(const WeightCapsules& capsules, const std::string& name, int64_t columns);

  const FormatRow& format() const { return format_; }
  std::string decoder() const;  // as in the names of its kernels
  int rows() const { return row_scales_.size(0); }
  int row_groups() const { return ceil_div(rows(), kRowGroupSize); }
  PackedWeight packed() const;
  // Requires it to be so many experts of so many rows, in whole groups.
  StackedWeight stacked(int experts, int64_t rows_of_each) const;

  // `others`, followed by this weight's tensors.
  std::vector<const Tensor*> with(std::vector<const Tensor*> others) const;

  // From K alone, since it fixes the order of summation.
  int gemv_threads() const;
  const char* gemv_variant(bool is_normed) const;  // the suffix of the kernel's name
  // An output takes `parts` rows.
  int gemv_blocks(int resident_blocks, bool is_normed, int parts = 1) const;
  RowGroupShare share(int blocks, int parts = 1) const {
    return {blocks, row_groups() / parts / blocks, row_groups() / parts % blocks};
  }

 private:
  int64_t scale_groups() const { return ceil_div(groups_, 1 << scale_shift_); }

  const FormatRow& format_;
  int groups_, scale_shift_;
  Tensor row_scales_, codes_;
  OptionalTensor group_scales_, zeros_;
};
