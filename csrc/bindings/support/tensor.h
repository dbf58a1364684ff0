// A tensor argument, read from a DLPack capsule. Each check raises ValueError with its name.
#pragma once

#include <dlpack/dlpack.h>

#include <cstdint>
#include <deque>
#include <initializer_list>
#include <optional>
#include <string>

#include "bindings/support/binding.h"

struct DType {
  DLDataTypeCode code;
  uint8_t bits;
  const char* name;
};

constexpr DType kUint8{kDLUInt, 8, "uint8"};
constexpr DType kInt32{kDLInt, 32, "int32"}, kInt64{kDLInt, 64, "int64"};
constexpr DType kFloat16{kDLFloat, 16, "float16"}, kFloat32{kDLFloat, 32, "float32"};
constexpr DType kBfloat16{kDLBfloat, 16, "bfloat16"};

class Tensor {
 public:
  static constexpr int64_t kAnySize = -1;

  enum class Layout { kContiguous, kAnyFirstStride };

  // Requires the dtype, the shape, the layout and aligned addresses.
  Tensor(const py::capsule& capsule, std::string name, DType dtype,
         std::initializer_list<int64_t> shape, int alignment = 16,
         Layout layout = Layout::kContiguous);

  // The one of `choices` that the capsule holds.
  static DType dtype_among(const py::capsule& capsule, const std::string& name,
                           std::initializer_list<DType> choices);

  int64_t size(int axis) const;
  int64_t first_stride() const { return first_stride_; }
  void* data() const;

  // The index of the CUDA device that holds all of `tensors`. Null stands for an absent one.
  static int common_device(const std::vector<const Tensor*>& tensors);

  [[noreturn]] void refuse(const std::string& requirement) const;

 private:
  Tensor(const py::capsule& capsule, std::string name);
  bool has(DType dtype) const;

  const DLTensor* fields_;
  std::string name_;
  int64_t first_stride_ = 0;
};

// A tensor that the caller may leave out.
class OptionalTensor {
 public:
  OptionalTensor(const std::optional<py::capsule>& capsule, std::string name, DType dtype,
                 std::initializer_list<int64_t> shape, int alignment = 16) {
    if (capsule) tensor_.emplace(*capsule, std::move(name), dtype, shape, alignment);
  }

  const Tensor* get() const { return tensor_ ? &*tensor_ : nullptr; }
  void* data() const { return tensor_ ? tensor_->data() : nullptr; }

 private:
  std::optional<Tensor> tensor_;
};

// The tensors of a call that has too many to name.
class TensorList {
 public:
  const Tensor& add(Tensor tensor) {
    return *all_.emplace_back(&owned_.emplace_back(std::move(tensor)));
  }
  const std::vector<const Tensor*>& all() const { return all_; }

 private:
  std::deque<Tensor> owned_;
  std::vector<const Tensor*> all_;
};

constexpr int64_t ceil_div(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}
