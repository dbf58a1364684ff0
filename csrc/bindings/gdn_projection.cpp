#include "sm70/gdn_projection.h"

#include "bindings/support/device.h"
#include "bindings/support/weight.h"

namespace {

void gdn_projection(const py::capsule& x_capsule, const WeightCapsules& qkvz_capsules,
                    const WeightCapsules& ba_capsules, const py::capsule& qkv_capsule,
                    const py::capsule& z_capsule, const py::capsule& b_capsule,
                    const py::capsule& a_capsule, const py::capsule& cleared_capsule,
                    uintptr_t stream) {
  const Tensor x(x_capsule, "x", kFloat16, {1, Tensor::kAnySize});
  const Weight qkvz(qkvz_capsules, "qkvz", x.size(1)), ba(ba_capsules, "ba", x.size(1));
  if (qkvz.format() == "fp16" || (ba.format() != "fp16" && ba.format() != qkvz.format())) {
    throw py::value_error("qkvz must be quantised, and ba fp16 or in the same format");
  }
  const Tensor qkv(qkv_capsule, "qkv", kFloat16, {1, Tensor::kAnySize}, 2);
  const Tensor b(b_capsule, "b", kFloat16, {1, Tensor::kAnySize}, 2);
  if (qkv.size(1) >= qkvz.rows()) qkv.refuse("leave rows of qkvz for z");
  if (2 * b.size(1) != ba.rows()) b.refuse("take half of the rows of ba");
  const Tensor z(z_capsule, "z", kFloat16, {1, qkvz.rows() - qkv.size(1)}, 2);
  const Tensor a(a_capsule, "a", kFloat16, {1, b.size(1)}, 2);
  const Tensor cleared(cleared_capsule, "cleared", kFloat16, {1, z.size(1)}, 2);
  const Device& device =
      Device::at(Tensor::common_device(ba.with(qkvz.with({&x, &qkv, &z, &b, &a, &cleared}))));

  const std::string kernel = "gdn_projection_" + qkvz.format() + "_" + ba.format();
  const int threads = qkvz.gemv_threads();
  const int blocks = qkvz.gemv_blocks(device.resident_blocks(kernel, threads));
  device.launch(kernel, {ba.quads() + blocks}, threads, stream,
                GdnProjectionArgs{{qkvz.packed(), qkv.data(), z.data(), int(qkv.size(1))},
                                  {ba.packed(), b.data(), a.data(), int(b.size(1))},
                                  qkvz.share(blocks),
                                  ba.quads(),
                                  x.data(),
                                  cleared.data()});
}

const Binding binding([](py::module_& module) { module.def("gdn_projection", &gdn_projection); });

}  // namespace
