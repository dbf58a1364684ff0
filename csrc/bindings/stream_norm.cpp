#include "sm70/stream_norm.h"

#include "bindings/support/device.h"
#include "bindings/support/norm.h"

namespace {

void stream_norm(const py::capsule& x_capsule, const NormCapsules& norm_capsules,
                 const py::capsule& out_capsule, uintptr_t stream) {
  const Tensor x(x_capsule, "x", kFloat16, {Tensor::kAnySize, Tensor::kAnySize});
  const int threads = norm_threads(x);
  const Norm norm(norm_capsules, x);
  const Tensor out(out_capsule, "out", kFloat16, {x.size(0), x.size(1)});
  Device::at(Tensor::common_device(norm.with({&x, &out})))
      .launch("stream_norm", {x.size(0)}, threads, stream,
              StreamNormArgs{x.data(), norm.fields(), out.data(), int(x.size(1) / kGroupSize)});
}

const Binding binding([](py::module_& module) { module.def("stream_norm", &stream_norm); });

}  // namespace
