#include "sm70/act_and_mul.h"

#include "bindings/support/device.h"
#include "bindings/support/tensor.h"
#include "common/units.h"

namespace act_and_mul_binding {

void act_and_mul(const py::capsule& x_capsule, const py::capsule& z_capsule, bool silu,
                 const py::capsule& out_capsule, uintptr_t stream) {
  constexpr auto kStrided = Tensor::Layout::kAnyFirstStride;
  const Tensor x(x_capsule, "x", kFloat16, {Tensor::kAnySize, Tensor::kAnySize}, 16, kStrided);
  const int64_t tokens = x.size(0), width = x.size(1);
  if (width % kUnitValues) x.refuse("be a multiple of 8 wide");
  const Tensor z(z_capsule, "z", kFloat16, {tokens, width}, 16, kStrided);
  const Tensor out(out_capsule, "out", kFloat16, {tokens, width});
  const int units = width / kUnitValues;
  Device::at(Tensor::common_device({&x, &z, &out}))
      .launch("act_and_mul", {tokens, ceil_div(units, kActAndMulThreads)}, kActAndMulThreads,
              stream,
              ActAndMulArgs{x.data(), z.data(), out.data(), x.first_stride() / kUnitValues,
                            z.first_stride() / kUnitValues, units, silu});
}

const Binding binding([](py::module_& module) { module.def("act_and_mul", &act_and_mul); });

}  // namespace act_and_mul_binding
