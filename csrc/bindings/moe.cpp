#include "sm70/moe.h"

#include <algorithm>

#include "bindings/support/device.h"
#include "bindings/support/mma_launch.h"
#include "bindings/support/weight.h"
#include "common/units.h"

namespace {

constexpr int64_t kAny = Tensor::kAnySize;
constexpr int kMaxGridRows = 65535;

void route(const py::capsule& logits_capsule, bool renormalize, const py::capsule& chosen_capsule,
           const py::capsule& weights_capsule, const py::capsule& openings_capsule,
           uintptr_t stream) {
  const Tensor logits(logits_capsule, "logits", kFloat16, {kAny, kAny}, 2);
  const int tokens = logits.size(0), experts = logits.size(1) - 1;
  if (experts > kMaxExperts) logits.refuse("be of at most 512 experts");
  const Tensor chosen(chosen_capsule, "chosen", kInt32, {tokens, kAny}, 4);
  const int choices = chosen.size(1);
  if (choices > std::min(experts, kMaxChosen)) chosen.refuse("be at most 32 of the experts");
  const Tensor weights(weights_capsule, "weights", kFloat32, {tokens, choices}, 4);
  const Tensor openings(openings_capsule, "openings", kFloat16, {tokens, 1}, 2);
  Device::at(Tensor::common_device({&logits, &chosen, &weights, &openings}))
      .launch("moe_route", {ceil_div(tokens, kRouteWarps)}, kRouteWarps * kWarpSize, stream,
              RouteArgs{logits.data(), static_cast<int*>(chosen.data()),
                        static_cast<float*>(weights.data()), openings.data(), tokens, experts,
                        choices, renormalize});
}

void by_pairs(const py::capsule& x_capsule, const WeightCapsules& gate_up_capsules,
              const WeightCapsules& down_capsules, int experts, const py::capsule& chosen_capsule,
              const py::capsule& weights_capsule, const py::capsule& inner_capsule,
              const py::capsule& out_capsule, uintptr_t stream) {
  const Tensor x(x_capsule, "x", kFloat16, {kAny, kAny});
  const int tokens = x.size(0), hidden = x.size(1);
  if (hidden > kGemvMaxThreads * kGroupSize) x.refuse("be at most 5120 wide");
  const Tensor chosen(chosen_capsule, "chosen", kInt32, {tokens, kAny}, 4);
  const int choices = chosen.size(1);
  const int64_t pairs = int64_t{tokens} * choices;
  if (pairs > kMaxGridRows) chosen.refuse("have at most 65535 entries");
  const Tensor weights(weights_capsule, "weights", kFloat32, {tokens, choices}, 4);
  const Tensor inner(inner_capsule, "inner", kFloat16, {pairs, kAny});
  const Tensor out(out_capsule, "out", kFloat16, {tokens, hidden}, 2);
  const Weight gate_up(gate_up_capsules, "gate and up", hidden);
  const Weight down(down_capsules, "down", inner.size(1));
  const StackedWeight first = gate_up.stacked(experts, 2 * inner.size(1));
  const StackedWeight second = down.stacked(experts, hidden);
  const Device& device = Device::at(
      Tensor::common_device(gate_up.with(down.with({&x, &chosen, &weights, &inner, &out}))));

  const std::string kernel = "moe_gate_up_" + gate_up.format();
  const int threads = gate_up.gemv_threads(), quads = inner.size(1) / kQuadRows;
  const int blocks = std::clamp<int64_t>(device.resident_blocks(kernel, threads) / pairs,
                                         ceil_div(quads, kGemvMaxQuads / 2), quads);
  const int* const numbers = static_cast<const int*>(chosen.data());
  device.launch(kernel, {blocks, pairs}, threads, stream,
                ExpertArgs{first,
                           x.data(),
                           numbers,
                           nullptr,
                           inner.data(),
                           choices,
                           {blocks, quads / blocks, quads % blocks}});
  device.launch("moe_down_" + down.format(), {hidden / kQuadRows, tokens}, kDownThreads, stream,
                ExpertArgs{second,
                           inner.data(),
                           numbers,
                           static_cast<const float*>(weights.data()),
                           out.data(),
                           choices,
                           {}});
}

void grouped(const py::capsule& x_capsule, const WeightCapsules& weight_capsules, bool gated,
             const py::capsule& starts_capsule, const std::optional<py::capsule>& places_capsule,
             const py::capsule& out_capsule, uintptr_t stream) {
  const Tensor x(x_capsule, "x", kFloat16, {kAny, kAny});
  const Tensor starts(starts_capsule, "starts", kInt32, {kAny}, 4);
  const int rows = x.size(0), experts = starts.size(0) - 1;
  if (experts > kMaxExperts) starts.refuse("be of at most 512 experts");
  const OptionalTensor places(places_capsule, "places", kInt64, {rows}, 8);
  const Tensor out(out_capsule, "out", kFloat16, {rows, kAny}, 2);
  const Weight weight(weight_capsules, "weight", x.size(1));
  const StackedWeight stack = weight.stacked(experts, out.size(1) << gated);
  const MmaLaunch launch = MmaLaunch::of_experts(stack.first, kGroupedTokens, kGroupedWarps);
  Device::at(Tensor::common_device(weight.with({&x, &starts, places.get(), &out})))
      .launch("moe_grouped_" + weight.format(), {launch.row_blocks(stack.first.rows), experts},
              launch.block(), stream,
              GroupedArgs{stack, x.data(), static_cast<const int*>(starts.data()),
                          static_cast<const long long*>(places.data()), out.data(), rows, gated});
}

void combine(const py::capsule& outputs_capsule, const py::capsule& weights_capsule,
             const py::capsule& out_capsule, uintptr_t stream) {
  const Tensor weights(weights_capsule, "weights", kFloat32, {kAny, kAny}, 4);
  const int64_t tokens = weights.size(0), choices = weights.size(1);
  const Tensor out(out_capsule, "out", kFloat16, {tokens, kAny});
  if (out.size(1) % kUnitValues) out.refuse("be a multiple of 8 wide");
  const Tensor outputs(outputs_capsule, "outputs", kFloat16, {tokens * choices, out.size(1)});
  const int units = out.size(1) / kUnitValues;
  Device::at(Tensor::common_device({&outputs, &weights, &out}))
      .launch("moe_combine", {tokens, ceil_div(units, kCombineThreads)}, kCombineThreads, stream,
              CombineArgs{outputs.data(), static_cast<const float*>(weights.data()), out.data(),
                          int(choices), units});
}

const Binding binding([](py::module_& module) {
  py::module_ moe = module.def_submodule("moe");
  moe.def("route", &route);
  moe.def("by_pairs", &by_pairs);
  moe.def("grouped", &grouped);
  moe.def("combine", &combine);
});

}  // namespace
