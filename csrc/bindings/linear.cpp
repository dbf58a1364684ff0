#include "bindings/support/device.h"
#include "bindings/support/mma_launch.h"
#include "bindings/support/norm.h"
#include "bindings/support/weight.h"

namespace linear_binding {

void linear(const py::capsule& x_capsule, const std::optional<NormCapsules>& norm_capsules,
            const WeightCapsules& weight_capsules, bool swiglu, bool is_invariant,
            const py::capsule& out_capsule, uintptr_t stream) {
  const Tensor x(x_capsule, "x", kFloat16, {Tensor::kAnySize, Tensor::kAnySize});
  const int tokens = x.size(0), parts = swiglu ? 2 : 1;
  const Weight weight(weight_capsules, "weight", x.size(1));
  if (tokens * x.size(1) / kGroupSize > INT32_MAX) x.refuse("hold under 2^35 values");
  if (swiglu && weight.rows() % (2 * kRowGroupSize)) {
    throw py::value_error("a SwiGLU weight must have a multiple of 8 rows");
  }
  const Norm norm(norm_capsules, x);
  norm.require_room_in_gemv(x, is_invariant);
  const Tensor out(out_capsule, "out", kFloat16, {tokens, weight.rows() / parts}, 2);
  const Device& device = Device::at(Tensor::common_device(norm.with(weight.with({&x, &out}))));

  if (tokens == 1 && !is_invariant) {
    const std::string variant =
        weight.gemv_variant(bool(norm)) + std::string(swiglu ? "_swiglu" : "");
    std::string kernel = "linear_gemv_" + weight.decoder() + variant;
    const int threads = weight.gemv_threads();
    const int blocks =
        weight.gemv_blocks(device.resident_blocks(kernel, threads), bool(norm), parts);
    if (variant.empty() && blocks == weight.row_groups()) kernel += "_one_row_group";
    device.launch(kernel, {blocks}, threads, stream,
                  GemvArgs{weight.packed(), weight.share(blocks, parts), x.data(), norm.fields(),
                           out.data()});
    return;
  }
  const MmaLaunch launch = MmaLaunch::of_linear(device, weight, tokens, is_invariant);
  // Tokens vary fastest, so the blocks that share weights run together and meet in L2.
  device.launch("linear" + launch.suffix() + "_" + weight.decoder(),
                {ceil_div(tokens, launch.tokens), launch.row_blocks(weight.rows())}, launch.block(),
                stream, MmaArgs{weight.packed(), x.data(), out.data(), tokens, swiglu});
}

void dequantize(const WeightCapsules& weight_capsules, int columns,
                const py::capsule& workspace_capsule, uintptr_t stream) {
  const Weight weight(weight_capsules, "weight", columns);
  const Tensor workspace(workspace_capsule, "workspace", kFloat16, {Tensor::kAnySize});
  const int64_t values = int64_t{weight.rows()} * columns;
  if (workspace.size(0) < values) workspace.refuse("hold " + std::to_string(values) + " values");
  const Device& device = Device::at(Tensor::common_device(weight.with({&workspace})));

  const PackedWeight packed = weight.packed();
  device.launch("linear_dequantize_" + weight.decoder(),
                {ceil_div(int64_t{2} * weight.row_groups() * packed.groups, kDequantizeThreads)},
                kDequantizeThreads, stream, DequantizeArgs{packed, workspace.data()});
}

const Binding binding([](py::module_& module) {
  module.def("linear", &linear);
  module.def("dequantize", &dequantize);
});

}  // namespace linear_binding
