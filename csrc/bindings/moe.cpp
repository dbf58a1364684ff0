#include "sm70/moe.h"

#include <algorithm>

#include "bindings/support/device.h"
#include "bindings/support/mma_launch.h"
#include "bindings/support/weight.h"
#include "common/units.h"

namespace moe_binding {

constexpr int64_t kAny = Tensor::kAnySize;
constexpr int kMaxGridRows = 65535;

// The router's choices, their weights, and the opening of the shared expert's gate.
using RoutingCapsules = std::tuple<py::capsule, py::capsule, py::capsule>;
// The shared expert's gate and up products, its down weight, and its output.
using SharedCapsules = std::tuple<py::capsule, WeightCapsules, py::capsule>;
// The logits, whether to renormalise, and the shared expert.
using FusedCapsules = std::tuple<py::capsule, bool, SharedCapsules>;

struct Routing {
  Routing(const RoutingCapsules& capsules, int64_t tokens)
      : chosen(std::get<0>(capsules), "chosen", kInt32, {tokens, kAny}, 4),
        weights(std::get<1>(capsules), "weights", kFloat32, {tokens, chosen.size(1)}, 4),
        openings(std::get<2>(capsules), "openings", kFloat16, {tokens, 1}, 2) {}

  RouteArgs from(const Tensor& logits, bool renormalize) const {
    const int experts = logits.size(1) - 1, choices = chosen.size(1);
    if (experts > kMaxExperts) logits.refuse("be of at most 512 experts");
    if (choices > std::min(experts, kMaxChosen)) chosen.refuse("be at most 32 of the experts");
    return {logits.data(),
            static_cast<int*>(chosen.data()),
            static_cast<float*>(weights.data()),
            openings.data(),
            int(chosen.size(0)),
            experts,
            choices,
            renormalize};
  }

  Tensor chosen, weights, openings;
};

struct Shared {
  Shared(const SharedCapsules& capsules, int64_t tokens, int64_t hidden)
      : gate_up(std::get<0>(capsules), "shared gate and up", kFloat16, {tokens, kAny}, 2),
        width(gate_up.size(1) / 2),
        down(std::get<1>(capsules), "shared down", ceil_div(width, kGroupSize) * kGroupSize),
        out(std::get<2>(capsules), "shared out", kFloat16, {gate_up.size(0), hidden}, 2) {
    if (gate_up.size(1) % 2 || width > kMaxSharedWidth)
      gate_up.refuse("be two halves of up to 16384");
    if (gate_up.size(0) > kMaxGridRows) gate_up.refuse("have at most 65535 rows");
    if (down.rows() != out.size(1) || down.rows() % kRowGroupSize) {
      out.refuse("be as wide as the shared down weight has rows, a multiple of 4");
    }
  }

  SharedArgs args() const {
    return {down.packed(), down.format().id, gate_up.data(), out.data(), width};
  }

  size_t inner_bytes() const { return down.packed().groups * kGroupSize * 2; }

  Tensor gate_up;
  int width;
  Weight down;
  Tensor out;
};

void route(const py::capsule& logits_capsule, bool renormalize, const RoutingCapsules& capsules,
           uintptr_t stream) {
  const Tensor logits(logits_capsule, "logits", kFloat16, {kAny, kAny}, 2);
  const Routing routing(capsules, logits.size(0));
  const RouteArgs args = routing.from(logits, renormalize);
  Device::at(Tensor::common_device({&logits, &routing.chosen, &routing.weights, &routing.openings}))
      .launch("moe_route", {ceil_div(args.tokens, kRouteWarps)}, kRouteWarps * kWarpSize, stream,
              args);
}

void shared_expert(const SharedCapsules& capsules, uintptr_t stream) {
  const Shared shared(capsules, kAny, kAny);
  const int blocks = ceil_div(shared.down.row_groups() * kSharedLanes, kSharedThreads);
  Device::at(Tensor::common_device(shared.down.with({&shared.gate_up, &shared.out})))
      .launch("moe_shared", {blocks, shared.out.size(0)},
              {kSharedThreads, 1, 1, shared.inner_bytes()}, stream, shared.args());
}

// With `fused`, the same two launches also write the routing, and add the shared expert.
void by_pairs(const py::capsule& x_capsule, const WeightCapsules& gate_up_capsules,
              const WeightCapsules& down_capsules, int experts,
              const RoutingCapsules& routing_capsules, const std::optional<FusedCapsules>& fused,
              const py::capsule& inner_capsule, const py::capsule& out_capsule, uintptr_t stream) {
  const Tensor x(x_capsule, "x", kFloat16, {kAny, kAny});
  const int tokens = x.size(0), hidden = x.size(1);
  if (hidden > kGemvMaxThreads * kGroupSize) x.refuse("be at most 5120 wide");
  const Routing routing(routing_capsules, tokens);
  const int choices = routing.chosen.size(1);
  const int64_t pairs = int64_t{tokens} * choices, rows = pairs + (fused ? tokens : 0);
  if (rows > kMaxGridRows) routing.chosen.refuse("have at most 65535 entries");
  const Tensor inner(inner_capsule, "inner", kFloat16, {pairs, kAny});
  const Tensor out(out_capsule, "out", kFloat16, {tokens, hidden}, 2);
  const Weight gate_up(gate_up_capsules, "gate and up", hidden);
  const Weight down(down_capsules, "down", inner.size(1));
  const int* const chosen = static_cast<const int*>(routing.chosen.data());
  ExpertArgs first{gate_up.stacked(experts, 2 * inner.size(1)),
                   x.data(),
                   chosen,
                   nullptr,
                   inner.data(),
                   choices,
                   {},
                   nullptr,
                   nullptr};
  ExpertArgs second{down.stacked(experts, hidden),
                    inner.data(),
                    chosen,
                    static_cast<const float*>(routing.weights.data()),
                    out.data(),
                    choices,
                    {},
                    nullptr,
                    routing.openings.data()};
  std::vector<const Tensor*> tensors = gate_up.with(
      down.with({&x, &routing.chosen, &routing.weights, &routing.openings, &inner, &out}));

  std::optional<Tensor> logits;
  std::optional<Shared> shared;
  Block block(gate_up.gemv_threads());
  if (fused) {
    logits = Tensor(std::get<0>(*fused), "logits", kFloat16, {tokens, experts + 1}, 2);
    shared.emplace(std::get<2>(*fused), tokens, hidden);
    tensors = shared->down.with(tensors);
    tensors.insert(tensors.end(), {&*logits, &shared->gate_up, &shared->out});
    block.shared_bytes = std::max(sizeof(ChoiceRoom), shared->inner_bytes());
    second.shared = shared->out.data();
  }
  const Device& device = Device::at(Tensor::common_device(tensors));

  const std::string kernel = (fused ? "moe_fused_" : "moe_gate_up_") + gate_up.decoder();
  const int row_groups = inner.size(1) / kRowGroupSize;
  const int blocks = std::clamp<int64_t>(device.resident_blocks(kernel, block) / rows,
                                         ceil_div(row_groups, kGemvMaxRowGroups / 2), row_groups);
  first.share = {blocks, row_groups / blocks, row_groups % blocks};
  if (fused) {
    const FusedArgs args{routing.from(*logits, std::get<1>(*fused)), first, shared->args()};
    device.launch(kernel, {blocks, rows}, block, stream, args);
  } else {
    device.launch(kernel, {blocks, rows}, block, stream, first);
  }
  device.launch("moe_down_" + down.decoder(), {hidden / kRowGroupSize, tokens}, kDownThreads,
                stream, second);
}

void grouped(const py::capsule& x_capsule, const WeightCapsules& weight_capsules, bool swiglu,
             const py::capsule& starts_capsule, const std::optional<py::capsule>& places_capsule,
             const py::capsule& out_capsule, uintptr_t stream) {
  const Tensor x(x_capsule, "x", kFloat16, {kAny, kAny});
  const Tensor starts(starts_capsule, "starts", kInt32, {kAny}, 4);
  const int rows = x.size(0), experts = starts.size(0) - 1;
  if (experts > kMaxExperts) starts.refuse("be of at most 512 experts");
  const OptionalTensor places(places_capsule, "places", kInt64, {rows}, 8);
  const Tensor out(out_capsule, "out", kFloat16, {rows, kAny}, 2);
  const Weight weight(weight_capsules, "weight", x.size(1));
  const StackedWeight stack = weight.stacked(experts, swiglu ? 2 * out.size(1) : out.size(1));
  const MmaLaunch launch = MmaLaunch::of_experts(stack.first, kGroupedTokens, kGroupedWarps);
  Device::at(Tensor::common_device(weight.with({&x, &starts, places.get(), &out})))
      .launch("moe_grouped_" + weight.decoder(), {launch.row_blocks(stack.first.rows), experts},
              launch.block(), stream,
              GroupedArgs{stack, x.data(), static_cast<const int*>(starts.data()),
                          static_cast<const long long*>(places.data()), out.data(), rows, swiglu});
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
  moe.def("shared_expert", &shared_expert);
  moe.def("by_pairs", &by_pairs);
  moe.def("grouped", &grouped);
  moe.def("combine", &combine);
});

}  // namespace moe_binding
