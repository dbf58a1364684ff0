#include "sm70/fused_add_rms_norm.h"

#include "bindings/support/device.h"
#include "bindings/support/norm.h"

namespace fused_add_rms_norm_binding {

constexpr int kWarpsOfAShare = 2;  // fewer gain nothing

void fused_add_rms_norm(const py::capsule& x_capsule, const NormCapsules& norm_capsules,
                        const py::capsule& out_capsule, uintptr_t stream) {
  const Tensor x(x_capsule, "x", kFloat16, {Tensor::kAnySize, Tensor::kAnySize});
  const int threads = norm_threads(x);
  const Norm norm(norm_capsules, x);
  const Tensor out(out_capsule, "out", kFloat16, {x.size(0), x.size(1)});
  if (out.data() == x.data()) out.refuse("not be x");
  const Device& device = Device::at(Tensor::common_device(norm.with({&x, &out})));
  const int shares = std::clamp<int>(device.sm_count() / x.size(0), 1,
                                     ceil_div(threads, kWarpsOfAShare * kWarpSize));
  device.launch(
      "fused_add_rms_norm", {x.size(0), shares}, threads, stream,
      FusedAddRmsNormArgs{x.data(), norm.fields(), out.data(), int(x.size(1) / kGroupSize)});
}

const Binding binding([](py::module_& module) {
  module.def("fused_add_rms_norm", &fused_add_rms_norm);
});

}  // namespace fused_add_rms_norm_binding
