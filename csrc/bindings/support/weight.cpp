#include "bindings/support/weight.h"

#include <algorithm>

namespace {

int bytes_per_row_group(const std::string& format) {
  if (format == "fp16") return 128;
  if (format == "fp8" || format == "fp8_block") return 64;
  if (format == "nvfp4") return 32;
  throw py::value_error("unknown weight format " + format);
}

int64_t scale_bytes_per_line(const std::string& format, int groups, int scale_shift) {
  if (format == "fp8_block") return ceil_div(groups, 1 << scale_shift) * sizeof(float);
  return format == "nvfp4" ? int64_t{groups} * kRowGroupSize : 0;
}

int whole_groups(int64_t columns) {
  if (columns <= 0 || columns % kGroupSize)
    throw py::value_error("K must be a positive multiple of 16");
  return columns / kGroupSize;
}

}  // namespace

Weight::Weight(const WeightCapsules& capsules, const std::string& name, int64_t columns)
    : format_(std::get<0>(capsules)),
      groups_(whole_groups(columns)),
      row_scales_(std::get<3>(capsules), name + " row scales", kFloat32, {Tensor::kAnySize}, 4),
      codes_(std::get<1>(capsules), name + " codes", kUint8,
             {row_groups(), int64_t{groups_} * bytes_per_row_group(format_)}) {
  const std::optional<py::capsule>& scales = std::get<2>(capsules);
  if (scales.has_value() != (scale_bytes_per_line(format_, groups_, kBlockShift) > 0)) {
    throw py::value_error(name + " must have group scales if and only if its format has them");
  }
  if (scales) {
    group_scales_ =
        Tensor(*scales, name + " group scales", kUint8, {row_groups(), Tensor::kAnySize}, 4);
    const int64_t bytes = group_scales_->size(1);
    if (bytes == scale_bytes_per_line(format_, groups_, 0)) scale_shift_ = 0;
    if (bytes != scale_bytes_per_line(format_, groups_, scale_shift_)) {
      group_scales_->refuse("have shape [row_groups, the bytes of a row_group's scales]");
    }
  }
  if (int64_t{row_groups()} * groups_ > INT32_MAX / 2) codes_.refuse("hold under 2^36 weights");
}

PackedWeight Weight::packed() const {
  return {codes_.data(),
          group_scales_ ? group_scales_->data() : nullptr,
          static_cast<const float*>(row_scales_.data()),
          rows(),
          groups_,
          scale_shift_};
}

StackedWeight Weight::stacked(int experts, int64_t rows_of_each) const {
  if (rows_of_each % kGroupSize || rows() != experts * rows_of_each) {
    row_scales_.refuse("be " + std::to_string(rows_of_each) + " for each expert, a multiple of 16");
  }
  if (reinterpret_cast<uintptr_t>(row_scales_.data()) % 16)
    row_scales_.refuse("be aligned to 16 bytes");
  PackedWeight first = packed();
  first.rows = rows_of_each;
  const int64_t lines = rows_of_each / kRowGroupSize;
  return {first, lines * codes_.size(1), group_scales_ ? lines * group_scales_->size(1) : 0,
          experts};
}

std::vector<const Tensor*> Weight::with(std::vector<const Tensor*> others) const {
  others.insert(others.end(), {&codes_, &row_scales_});
  if (group_scales_) others.push_back(&*group_scales_);
  return others;
}

const char* Weight::gemv_variant(bool is_normed) const {
  return is_normed ? "_normed" : groups_ > kGemvMaxThreads ? "_long" : "";
}

int Weight::gemv_threads() const {
  const int passes = ceil_div(groups_, kGemvMaxThreads);
  return ceil_div(groups_, passes * kWarpSize) * kWarpSize;
}

int Weight::gemv_blocks(int resident_blocks, bool is_normed, int parts) const {
  const int shares = row_groups() / parts;
  // More blocks balance the SMs better, but each prepares x anew, which weighs most on NVFP4.
  const int blocks = resident_blocks * (format_ == "nvfp4" || is_normed ? 1 : 3);
  if (shares <= blocks * (kGemvMaxRowGroups / parts)) return std::min(shares, blocks);
  // Many waves in any case: short blocks keep the last one short.
  constexpr int kSharesPerShortBlock = 3;
  return ceil_div(shares, kSharesPerShortBlock);
}
