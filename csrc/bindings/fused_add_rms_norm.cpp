#include "sm70/fused_add_rms_norm.h"

#include "bindings/support/device.h"
#include "bindings/support/norm.h"

namespace fused_add_rms_norm_binding {

void fused_add_rms_norm(const py::capsule& x_capsule, const NormCapsules& norm_capsules,
                        const py::capsule& out_capsule, uintptr_t stream) {
  const Tensor x(x_capsule, "x", kFloat16, {Tensor::kAnySize, Tensor::kAnySize});
  const int threads = norm_threads(x);
  const Norm norm(norm_capsules, x);
  const Tensor out(out_capsule, "out", kFloat16, {x.size(0), x.size(1)});
  Device::at(Tensor::common_device(norm.with({&x, &out})))
      .launch(
          "fused_add_rms_norm", {x.size(0)}, threads, stream,
          FusedAddRmsNormArgs{x.data(), norm.fields(), out.data(), int(x.size(1) / kGroupSize)});
}

const Binding binding([](py::module_& module) {
  module.def("fused_add_rms_norm", &fused_add_rms_norm);
});

}  // namespace fused_add_rms_norm_binding
