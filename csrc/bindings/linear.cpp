#include "bindings/support/device.h"
#include "bindings/support/weight.h"

namespace {

constexpr int kMaxTokens = 64;

void linear(const py::capsule& x_capsule, const WeightCapsules& weight_capsules,
            const py::capsule& out_capsule, uintptr_t stream) {
  const Tensor x(x_capsule, "x", kFloat16, {Tensor::kAnySize, Tensor::kAnySize});
  const int tokens = x.size(0);
  if (tokens > kMaxTokens) x.refuse("have at most " + std::to_string(kMaxTokens) + " rows");
  const Weight weight(weight_capsules, "weight", x.size(1));
  const Tensor out(out_capsule, "out", kFloat16, {tokens, weight.rows()}, 2);
  const Device& device = Device::at(Tensor::common_device(weight.with({&x, &out})));

  if (tokens == 1) {
    const std::string kernel = "linear_gemv_" + weight.format();
    const int threads = weight.gemv_threads();
    const int blocks = weight.gemv_blocks(device.resident_blocks(kernel, threads));
    device.launch(kernel, {blocks}, threads, stream,
                  GemvArgs{weight.packed(), weight.share(blocks), x.data(), out.data()});
    return;
  }
  // Tokens vary fastest, so the blocks that share weights run together and meet in L2.
  const int per_block = tokens <= kMmaTokens ? kMmaTokens : 2 * kMmaTokens;
  device.launch("linear_mma" + std::to_string(per_block) + "_" + weight.format(),
                {ceil_div(tokens, per_block), ceil_div(weight.rows(), kMmaRows)},
                kMmaWarps * kWarpSize, stream,
                MmaArgs{weight.packed(), x.data(), out.data(), tokens});
}

void dequantize(const WeightCapsules& weight_capsules, int columns,
                const py::capsule& workspace_capsule, uintptr_t stream) {
  const Weight weight(weight_capsules, "weight", columns);
  const Tensor workspace(workspace_capsule, "workspace", kFloat16, {Tensor::kAnySize});
  const int64_t values = int64_t{weight.rows()} * columns;
  if (workspace.size(0) < values) workspace.refuse("hold " + std::to_string(values) + " values");
  const Device& device = Device::at(Tensor::common_device(weight.with({&workspace})));

  const PackedWeight packed = weight.packed();
  device.launch("linear_dequantize_" + weight.format(),
                {ceil_div(int64_t{weight.quads()} * packed.groups, kDequantizeThreads)},
                kDequantizeThreads, stream, DequantizeArgs{packed, workspace.data()});
}

const Binding binding([](py::module_& module) {
  module.def("linear", &linear);
  module.def("dequantize", &dequantize);
});

}  // namespace
