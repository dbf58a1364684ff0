#include "bindings/support/tensor.h"

#include <cstring>

namespace {

template <class Sizes>
std::string describe(const Sizes& sizes) {
  std::string text;
  for (const int64_t size : sizes) {
    text += (text.empty() ? "" : ", ") + (size == Tensor::kAnySize ? "any" : std::to_string(size));
  }
  return "[" + text + "]";
}

}  // namespace

Tensor::Tensor(const py::capsule& capsule, std::string name)
    : fields_(capsule.get_pointer<DLTensor>()), name_(std::move(name)) {
  if (!capsule.name() || std::strcmp(capsule.name(), "dltensor")) refuse("be a DLPack capsule");
}

bool Tensor::has(DType dtype) const {
  const DLDataType own = fields_->dtype;
  return own.code == dtype.code && own.bits == dtype.bits && own.lanes == 1;
}

DType Tensor::dtype_among(const py::capsule& capsule, const std::string& name,
                          std::initializer_list<DType> choices) {
  const Tensor tensor(capsule, name);
  std::string names;
  for (const DType dtype : choices) {
    if (tensor.has(dtype)) return dtype;
    names += (names.empty() ? "" : " or ") + std::string(dtype.name);
  }
  tensor.refuse("have dtype " + names);
}

Tensor::Tensor(const py::capsule& capsule, std::string name, DType dtype,
               std::initializer_list<int64_t> shape, int alignment, Layout layout)
    : Tensor(capsule, std::move(name)) {
  if (!has(dtype)) refuse(std::string("have dtype ") + dtype.name);

  bool fits = fields_->ndim == int(shape.size());
  for (int axis = 0; fits && axis < fields_->ndim; ++axis) {
    const int64_t wanted = shape.begin()[axis];
    fits = wanted == kAnySize ? size(axis) > 0 && size(axis) <= INT32_MAX : size(axis) == wanted;
  }
  if (!fits) {
    refuse("have shape " + describe(shape) + ", not " +
           describe(std::vector(fields_->shape, fields_->shape + fields_->ndim)));
  }

  int64_t stride = 1;
  for (int axis = fields_->ndim - 1; axis >= 0; stride *= size(axis--)) {
    first_stride_ = fields_->strides && size(axis) > 1 ? fields_->strides[axis] : stride;
    if (first_stride_ != stride && (axis > 0 || layout == Layout::kContiguous))
      refuse("be contiguous");
  }
  const int64_t step = layout == Layout::kContiguous ? 0 : first_stride_ * dtype.bits / 8;
  if (reinterpret_cast<uintptr_t>(data()) % alignment || step % alignment) {
    refuse("be aligned to " + std::to_string(alignment) + " bytes");
  }
}

int64_t Tensor::size(int axis) const { return fields_->shape[axis]; }

void* Tensor::data() const { return static_cast<char*>(fields_->data) + fields_->byte_offset; }

int Tensor::common_device(const std::vector<const Tensor*>& tensors) {
  const Tensor& first = *tensors.front();
  for (const Tensor* tensor : tensors) {
    if (!tensor) continue;
    if (tensor->fields_->device.device_type != kDLCUDA) tensor->refuse("be on a CUDA device");
    if (tensor->fields_->device.device_id != first.fields_->device.device_id) {
      tensor->refuse("be on the same device as " + first.name_);
    }
  }
  return first.fields_->device.device_id;
}

void Tensor::refuse(const std::string& requirement) const {
  throw py::value_error(name_ + " must " + requirement);
}
