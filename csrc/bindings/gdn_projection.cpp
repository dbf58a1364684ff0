#include "sm70/gdn_projection.h"

#include "bindings/support/device.h"
#include "bindings/support/mma_launch.h"
#include "bindings/support/norm.h"
#include "bindings/support/weight.h"

namespace gdn_projection_binding {

SplitProjection split(const Weight& weight, const Tensor& below, const Tensor& above) {
  return {weight.packed(),
          below.data(),
          above.data(),
          int(below.size(1)),
          int(below.first_stride()),
          int(above.first_stride())};
}

void gdn_projection(const py::capsule& x_capsule, const std::optional<NormCapsules>& norm_capsules,
                    const WeightCapsules& qkvz_capsules, const WeightCapsules& ba_capsules,
                    bool is_invariant, const py::capsule& qkv_capsule, const py::capsule& z_capsule,
                    const py::capsule& b_capsule, const py::capsule& a_capsule,
                    const std::optional<py::capsule>& cleared_capsule, uintptr_t stream) {
  const Tensor x(x_capsule, "x", kFloat16, {Tensor::kAnySize, Tensor::kAnySize});
  const int tokens = x.size(0);
  if (tokens > kProjectionMaxTokens) {
    x.refuse("have at most " + std::to_string(kProjectionMaxTokens) + " rows");
  }
  const Weight qkvz(qkvz_capsules, "qkvz", x.size(1)), ba(ba_capsules, "ba", x.size(1));
  if (ba.format().id != Format::fp16 && ba.format().id != qkvz.format().id) {
    throw py::value_error("ba must be fp16 or in the format of qkvz");
  }
  const Norm norm(norm_capsules, x);
  norm.require_room_in_gemv(x, is_invariant);
  const auto output = [&](const py::capsule& capsule, const char* name, int64_t width) {
    return Tensor(capsule, name, kFloat16, {tokens, width}, 2, Tensor::Layout::kAnyFirstStride);
  };
  const Tensor qkv = output(qkv_capsule, "qkv", Tensor::kAnySize);
  const Tensor b = output(b_capsule, "b", Tensor::kAnySize);
  if (qkv.size(1) >= qkvz.rows()) qkv.refuse("leave rows of qkvz for z");
  if (b.size(1) != ceil_div(ba.rows(), 2)) b.refuse("take half of the rows of ba");
  const Tensor z = output(z_capsule, "z", qkvz.rows() - qkv.size(1));
  const Tensor a = output(a_capsule, "a", ba.rows() / 2);
  const OptionalTensor cleared(cleared_capsule, "cleared", kFloat16, {tokens, z.size(1)}, 2);
  const Device& device = Device::at(
      Tensor::common_device(norm.with(ba.with(qkvz.with({&x, &qkv, &z, &b, &a, cleared.get()})))));

  const bool has_own_kernel = ba.format().id == Format::fp16 || ba.decoder() == qkvz.decoder();
  const auto decoder = [&](const Weight& weight) {
    return has_own_kernel ? weight.decoder() : weight.format().name;
  };
  std::string kernel = "gdn_projection_" + decoder(qkvz) + "_" + decoder(ba);
  GdnProjectionArgs args{
      split(qkvz, qkv, z), split(ba, b, a), {}, ba.row_groups(), 0, tokens, x.data(),
      norm.fields(),       cleared.data()};
  if (tokens > 1 || is_invariant) {
    // Each keeps the splits of its own launch, and b/a's take turns on the warps of qkvz's.
    const MmaLaunch of_ba = MmaLaunch::of_linear(device, ba, tokens, is_invariant);
    MmaLaunch launch = MmaLaunch::of_linear(device, qkvz, tokens, is_invariant);
    launch.row_tiles = 1;
    args.ba_blocks = launch.row_blocks(ba.rows());
    args.ba_split_k = of_ba.split_k;
    Block block = launch.block();
    block.shared_bytes = std::max(block.shared_bytes, of_ba.shared_bytes());
    device.launch(
        kernel + launch.suffix(),
        {ceil_div(tokens, launch.tokens), args.ba_blocks + launch.row_blocks(qkvz.rows())}, block,
        stream, args);
    return;
  }
  kernel += qkvz.gemv_variant(bool(norm));
  const int threads = qkvz.gemv_threads();
  // In a single wave, a block too many would be a second one.
  const int room = std::max(1, device.resident_blocks(kernel, threads) - args.ba_blocks);
  const int blocks = qkvz.gemv_blocks(room, bool(norm));
  args.qkvz_share = qkvz.share(blocks);
  device.launch(kernel, {args.ba_blocks + blocks}, threads, stream, args);
}

const Binding binding([](py::module_& module) { module.def("gdn_projection", &gdn_projection); });

}  // namespace gdn_projection_binding
