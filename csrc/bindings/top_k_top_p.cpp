#include "sm70/top_k_top_p.h"

#include "bindings/support/device.h"
#include "bindings/support/tensor.h"

namespace top_k_top_p_binding {

void top_k_top_p(const py::capsule& logits_capsule, const std::optional<py::capsule>& k_capsule,
                 const std::optional<py::capsule>& p_capsule, uintptr_t stream) {
  const Tensor logits(logits_capsule, "logits", kFloat32, {Tensor::kAnySize, Tensor::kAnySize}, 4);
  if (logits.size(1) > 1 << 24) logits.refuse("be at most 2^24 wide, to be counted in FP32");
  const OptionalTensor top_k(k_capsule, "top-k", kInt32, {logits.size(0)}, 4);
  const OptionalTensor top_p(p_capsule, "top-p", kFloat32, {logits.size(0)}, 4);
  Device::at(Tensor::common_device({&logits, top_k.get(), top_p.get()}))
      .launch("top_k_top_p", {logits.size(0)}, kTopKTopPThreads, stream,
              TopKTopPArgs{static_cast<float*>(logits.data()), static_cast<int*>(top_k.data()),
                           static_cast<float*>(top_p.data()), int(logits.size(1))});
}

const Binding binding([](py::module_& module) { module.def("top_k_top_p", &top_k_top_p); });

}  // namespace top_k_top_p_binding
