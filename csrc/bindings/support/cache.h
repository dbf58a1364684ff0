// A paged KV cache argument.
#pragma once

#include <numeric>
#include <tuple>

#include "bindings/support/device.h"
#include "bindings/support/tensor.h"
#include "sm70/attention.h"

// Within these, the reciprocal of the block size is exact.
constexpr int kMaxLength = 1 << 22, kMaxBlockSize = 1 << 14;

// The cache, and the scales of K and V.
using CacheCapsules = std::tuple<py::capsule, py::capsule, py::capsule>;

class Cache {
 public:
  explicit Cache(const CacheCapsules& capsules)
      : dtype_(Tensor::dtype_among(std::get<0>(capsules), "cache", {kFloat16, kUint8})),
        values_(std::get<0>(capsules), "cache", dtype_,
                {Tensor::kAnySize, 2, Tensor::kAnySize, Tensor::kAnySize, Tensor::kAnySize}, 16,
                Tensor::Layout::kAnyFirstStride),
        k_scales_(std::get<1>(capsules), "k scales", kFloat32, {Tensor::kAnySize}, 4),
        v_scales_(std::get<2>(capsules), "v scales", kFloat32, {k_scales_.size(0)}, 4) {
    if (head_size() != 64 && head_size() != 128 && head_size() != 256) {
      values_.refuse("have heads of 64, 128 or 256");
    }
    if (block_size() % 16 || block_size() > kMaxBlockSize) {
      values_.refuse("have blocks of a multiple of 16 tokens, up to " +
                     std::to_string(kMaxBlockSize));
    }
    if (values_.size(0) * block_size() > INT32_MAX || kv_heads() > 128) {
      values_.refuse("have under 2^31 slots and at most 128 heads");
    }
    if (k_scales_.size(0) != 1 && k_scales_.size(0) != kv_heads()) {
      k_scales_.refuse("be one, or one for each KV head");
    }
  }

  int block_size() const { return values_.size(2); }
  int kv_heads() const { return values_.size(3); }
  int head_size() const { return values_.size(4); }
  std::string type() const { return dtype_.bits == 8 ? "e4m3" : "fp16"; }
  Grid copy_grid(int64_t tokens) const {
    const int64_t units = tokens * kv_heads() * head_size() / kUnitValues;
    if (units > INT32_MAX) throw py::value_error("a copy must have under 2^31 units");
    return {ceil_div(units, kCopyThreads), 2};
  }

  PagedCache paged() const {
    return {
        values_.data(),
        values_.first_stride(),
        {static_cast<const float*>(k_scales_.data()), static_cast<const float*>(v_scales_.data())},
        k_scales_.size(0) > 1,
        int(values_.size(0)),
        block_size(),
        kv_heads(),
        head_size()};
  }

  int64_t row_values() const { return int64_t{kv_heads()} * head_size(); }
  unsigned value_offset() const { return block_size() * row_values() * dtype_.bits / 8; }

  // The same memory as blocks of one team's tokens, whose numbers are addresses in some unit.
  PagedCache by_address() const {
    const int64_t stride = values_.first_stride(),
                  unit = std::gcd(stride, kTeamTokens * row_values());
    const int64_t last =
        (values_.size(0) - 1) * stride + (block_size() - kTeamTokens) * row_values();
    if (last / unit >= INT32_MAX) values_.refuse("have blocks at a rounder stride");
    PagedCache fine = paged();
    fine.block_stride = unit;
    fine.blocks = last / unit + 1;
    fine.block_size = kTeamTokens;
    return fine;
  }

  const Device& device_with(std::vector<const Tensor*> others) const {
    others.insert(others.end(), {&values_, &k_scales_, &v_scales_});
    return Device::at(Tensor::common_device(others));
  }

 private:
  DType dtype_;
  Tensor values_, k_scales_, v_scales_;
};
