#include "dsv4/dsv4_rms.h"

#include <algorithm>

#include "bindings/support/device.h"
#include "bindings/support/tensor.h"

namespace dsv4_rms_binding {

constexpr int64_t kAny = Tensor::kAnySize;

DType dtype_of(const py::capsule& x) {
  return Tensor::dtype_among(x, "x", {kFloat32, kFloat16, kBfloat16});
}

// Forward, or with a gradient backward.
void rows(const py::capsule& x_capsule, const std::optional<py::capsule>& gradient_capsule,
          float eps, const py::capsule& out_capsule, uintptr_t stream) {
  const DType dtype = dtype_of(x_capsule);
  const Tensor x(x_capsule, "x", dtype, {kAny, kAny});
  const int64_t count = x.size(0);
  const int width = x.size(1);
  if (width < kUnitValues || width > kRmsMaxWidth || width & (width - 1)) {
    x.refuse("be a power of two from 8 to 8192 wide");
  }
  const OptionalTensor gradient(gradient_capsule, "gradient", dtype, {count, width});
  const Tensor out(out_capsule, "out", dtype, {count, width});
  const Device& device = Device::at(Tensor::common_device({&x, gradient.get(), &out}));

  const int lanes = std::min(width / kUnitValues, kWarpSize);
  const std::string kernel = std::string("dsv4_rms_") +
                             (gradient.get() ? "backward_" : "forward_") +
                             (width == kHeadWidth ? "head_" : "any_") + dtype.name;
  device.launch(
      kernel, {ceil_div(count * lanes, kRmsThreads)}, kRmsThreads, stream,
      RmsArgs{x.data(), gradient.data(), out.data(), count, width, __builtin_ctz(lanes), eps});
}

void rope(const py::capsule& x_capsule, float eps, const py::capsule& rotations_capsule,
          const py::capsule& positions_capsule, const py::capsule& out_capsule, uintptr_t stream) {
  constexpr auto kStrided = Tensor::Layout::kAnyFirstStride;
  const DType dtype = dtype_of(x_capsule);
  const Tensor x(x_capsule, "x", dtype, {kAny, kAny, kHeadWidth}, 16, kStrided);
  const int64_t tokens = x.size(0), heads = x.size(1);
  if (tokens * heads > INT32_MAX || heads * kHeadWidth > INT32_MAX) x.refuse("have fewer rows");
  const Tensor rotations(rotations_capsule, "rotations", kFloat32, {kAny, kRopeWidth});
  const DType index = Tensor::dtype_among(positions_capsule, "positions", {kInt32, kInt64});
  const Tensor positions(positions_capsule, "positions", index, {tokens}, index.bits / 8);
  const Tensor out(out_capsule, "out", dtype, {tokens, heads, kHeadWidth}, 16, kStrided);
  if (out.first_stride() < heads * kHeadWidth) out.refuse("not overlap itself");
  const Device& device = Device::at(Tensor::common_device({&x, &rotations, &positions, &out}));

  device.launch_early(
      std::string("dsv4_rms_rope_") + dtype.name,
      {ceil_div(tokens * heads, kRmsThreads / kWarpSize)}, kRmsThreads, stream,
      RmsRopeArgs{x.data(), out.data(), x.first_stride(), out.first_stride(),
                  static_cast<const float*>(rotations.data()), positions.data(), unsigned(tokens),
                  unsigned(heads), unsigned(rotations.size(0)), index.bits == 64, eps});
}

const Binding binding([](py::module_& module) {
  module.def_submodule("dsv4_rms").def("rows", &rows).def("rope", &rope);
});

}  // namespace dsv4_rms_binding
