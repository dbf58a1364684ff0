#include "bindings/support/weight.h"

#include <algorithm>

namespace {

int whole_groups(int64_t columns) {
  if (columns <= 0 || columns % kGroupSize)
    throw py::value_error("K must be a positive multiple of 16");
  return columns / kGroupSize;
}

// Also requires the optional tensors to be those that the format has.
int scale_shift_of(const WeightCapsules& capsules, const FormatRow& format,
                   const std::string& name) {
  if (std::get<2>(capsules).has_value() != (format.scale_bytes > 0)) {
    throw py::value_error(name + " must have group scales if and only if its format has them");
  }
  if (std::get<5>(capsules) && !format.zero_bytes) {
    throw py::value_error(name + " must have no zero points in " + format.name);
  }
  if (!format.scale_bytes) return 0;
  const int64_t size = std::get<4>(capsules);
  const bool is_power_of_two = size >= kGroupSize && size <= INT32_MAX && !(size & (size - 1));
  if (!is_power_of_two || (format.group_size && size != format.group_size)) {
    throw py::value_error(format.name + " has no groups of " + std::to_string(size));
  }
  return __builtin_ctz(size / kGroupSize);
}

}  // namespace

Weight::Weight(const WeightCapsules& capsules, const std::string& name, int64_t columns)
    : format_(FormatRow::named(std::get<0>(capsules))),
      groups_(whole_groups(columns)),
      scale_shift_(scale_shift_of(capsules, format_, name)),
      row_scales_(std::get<3>(capsules), name + " row scales", kFloat32, {Tensor::kAnySize}, 4),
      codes_(std::get<1>(capsules), name + " codes", kUint8,
             {row_groups(), columns * kRowGroupSize * format_.code_bits / 8}),
      group_scales_(std::get<2>(capsules), name + " group scales", kUint8,
                    {row_groups(), scale_groups() * format_.scale_bytes}, format_.scale_bytes),
      zeros_(std::get<5>(capsules), name + " zero points", kUint8,
             {row_groups(), scale_groups() * format_.zero_bytes}, format_.zero_bytes) {
  if (int64_t{row_groups()} * groups_ > INT32_MAX / 2) codes_.refuse("hold under 2^36 weights");
}

std::string Weight::decoder() const {
  const bool has_one_scale_a_step = 1 << scale_shift_ >= kStepGroups && groups_ % kStepGroups == 0;
  const bool is_plain = format_.id == Format::int4 && !zeros_.get() && has_one_scale_a_step;
  return is_plain ? "int4_plain" : format_.name;
}

PackedWeight Weight::packed() const {
  return {codes_.data(),
          group_scales_.data(),
          zeros_.get() ? zeros_.data() : row_scales_.data(),
          static_cast<const float*>(row_scales_.data()),
          rows(),
          groups_,
          scale_shift_,
          int(scale_groups()),
          zeros_.get() ? 0 : ~0u};
}

StackedWeight Weight::stacked(int experts, int64_t rows_of_each) const {
  if (rows_of_each % kGroupSize || rows() != experts * rows_of_each) {
    row_scales_.refuse("be " + std::to_string(rows_of_each) + " for each expert, a multiple of 16");
  }
  if (reinterpret_cast<uintptr_t>(row_scales_.data()) % 16)
    row_scales_.refuse("be aligned to 16 bytes");
  PackedWeight first = packed();
  first.rows = rows_of_each;
  const auto bytes_of_each = [&](const Tensor* lines) {
    return lines ? rows_of_each / kRowGroupSize * lines->size(1) : 0;
  };
  return {first, bytes_of_each(&codes_), bytes_of_each(group_scales_.get()),
          bytes_of_each(zeros_.get()), experts};
}

std::vector<const Tensor*> Weight::with(std::vector<const Tensor*> others) const {
  others.insert(others.end(), {&codes_, &row_scales_, group_scales_.get(), zeros_.get()});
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
  // More blocks balance the SMs better, but each prepares x anew, which weighs most on short codes.
  const int blocks = resident_blocks * (format_.code_bits == 4 || is_normed ? 1 : 3);
  if (shares <= blocks * (kGemvMaxRowGroups / parts)) return std::min(shares, blocks);
  // Many waves in any case: short blocks keep the last one short.
  constexpr int kSharesPerShortBlock = 3;
  return ceil_div(shares, kSharesPerShortBlock);
}
