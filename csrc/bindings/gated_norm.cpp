#include "sm70/gated_norm.h"

#include "bindings/support/device.h"
#include "bindings/support/tensor.h"
#include "common/warp.h"

namespace gated_norm_binding {

void gated_norm(const py::capsule& x_capsule, const py::capsule& z_capsule,
                const py::capsule& weight_capsule, float eps, bool silu,
                const py::capsule& out_capsule, uintptr_t stream) {
  const DType dtype = Tensor::dtype_among(x_capsule, "x", {kFloat32, kFloat16});
  const Tensor x(x_capsule, "x", dtype, {Tensor::kAnySize, Tensor::kAnySize});
  const int64_t rows = x.size(0), width = x.size(1);
  if (width != 64 && width != 128 && width != 256) x.refuse("be 64, 128 or 256 wide");
  const Tensor z(z_capsule, "z", kFloat16, {rows, width});
  const Tensor weight(weight_capsule, "weight", kFloat16, {width});
  const Tensor out(out_capsule, "out", kFloat16, {rows, width});
  const Device& device = Device::at(Tensor::common_device({&x, &z, &weight, &out}));

  device.launch(std::string("gated_norm_") + dtype.name + "_" + std::to_string(width), {rows},
                kWarpSize, stream,
                GatedNormArgs{x.data(), z.data(), weight.data(), out.data(), eps, silu});
}

const Binding binding([](py::module_& module) { module.def("gated_norm", &gated_norm); });

}  // namespace gated_norm_binding
