#include "sm70/hc.h"

#include <algorithm>

#include "bindings/support/device.h"
#include "bindings/support/peer_memory.h"
#include "common/tensor_core.h"

namespace hc_binding {

using OptionalCapsule = std::optional<py::capsule>;
constexpr int64_t kAny = Tensor::kAnySize;

// The state, the block's output and the injection.
using InputCapsules = std::tuple<py::capsule, OptionalCapsule, OptionalCapsule>;
// Norm, down, up and eps.
using WeightCapsules = std::tuple<py::capsule, py::capsule, py::capsule, float>;
// The combined state, normed, lowrank, injection and mixed.
using StageCapsules =
    std::tuple<OptionalCapsule, py::capsule, py::capsule, OptionalCapsule, py::capsule>;

// The tensors of one call. Its state gives the dtype and the sizes.
class Call {
 public:
  explicit Call(const py::capsule& capsule)
      : dtype_(Tensor::dtype_among(capsule, "state", {kFloat16, kBfloat16})) {
    const Tensor& state = add(capsule, "state", {kAny, kAny});
    tokens = state.size(0), width = state.size(1), hidden = width / kHcStreams;
    units = hidden / kUnitValues, threads = ceil_div(units, kWarpSize) * kWarpSize;
    if (tokens > kHcMaxTokens) state.refuse("have at most 16 rows");
    if (width % (kHcStreams * kUnitValues) || units > kHcMaxThreads) {
      state.refuse("hold 4 streams of a multiple of 8 values, up to 8192");
    }
  }

  const Tensor& add(const py::capsule& capsule, const char* name,
                    std::initializer_list<int64_t> shape, int alignment = 16) {
    return tensors.add(Tensor(capsule, name, dtype_, shape, alignment));
  }

  void* optional(const OptionalCapsule& capsule, const char* name,
                 std::initializer_list<int64_t> shape, int alignment = 16) {
    return capsule ? add(*capsule, name, shape, alignment).data() : nullptr;
  }

  // With no norm and no rows yet.
  HcDownArgs combine(const InputCapsules& inputs, const OptionalCapsule& combined) {
    if (!std::get<1>(inputs) != !combined) {
      throw py::value_error("block_output and combined must come together");
    }
    HcDownArgs args{};
    args.state = tensors.all()[0]->data();
    args.block_output = optional(std::get<1>(inputs), "block_output", {tokens, hidden});
    args.injection = optional(std::get<2>(inputs), "injection", {tokens, kHcStreams}, 2);
    args.combined = optional(combined, "combined", {tokens, width});
    args.stream_units = units;
    args.partials.tokens = tokens;
    args.partials.links.ranks = 1;
    return args;
  }

  bool is_float16() const { return dtype_.code == kFloat16.code; }
  std::string kernel(const std::string& stem) const { return stem + "_" + dtype_.name; }
  std::string sized_kernel(const std::string& stem) const {
    return kernel(stem + (units == kHcUsualUnits ? "_usual" : "_any"));
  }

  int tokens, width, hidden, units, threads;
  TensorList tensors;

 private:
  DType dtype_;
};

// Blocks that wait for a peer must all be resident, and leave half the card to other streams.
int room_for(const Device& device, const std::string& kernel, Block block,
             const PeerMemory& peers) {
  return device.resident_blocks(kernel, block) / (2 * peers.cohabitants());
}

// The combine and the norm, then any rows, with a row of the grid for each token.
void launch_down(const Device& device, const Call& call, const HcDownArgs& args,
                 const PeerMemory* peers, uintptr_t stream) {
  const std::string kernel = call.sized_kernel(args.summing_blocks ? "hc_sum_down" : "hc_down");
  const Block block(call.threads, 1, 1, call.threads * 2 * kUnitValues);
  const int room = (args.summing_blocks ? room_for(device, kernel, block, *peers)
                                        : device.resident_blocks(kernel, block)) /
                   call.tokens;
  // A second wave of blocks would cost more than a second launch, which reads the rows only once.
  const bool has_rows_apart = args.row_jobs && call.tokens > 1 && call.units == kHcUsualUnits &&
                              args.summing_blocks + args.row_jobs + kHcStreams > room;
  HcDownArgs first = args;
  if (has_rows_apart) first.row_jobs = 0;
  int blocks = first.row_jobs + kHcStreams;
  if (first.summing_blocks) {
    first.summing_blocks = std::clamp(room - kHcStreams, 1, first.summing_blocks);
    blocks = first.summing_blocks + std::clamp(room - first.summing_blocks, 1, blocks);
  }
  device.launch(kernel, {blocks, call.tokens}, block, stream, first);
  if (has_rows_apart) {
    device.launch(call.kernel("hc_rows"), {args.row_jobs, ceil_div(call.tokens, kTileTokens)},
                  call.threads, stream, args);
  }
}

void launch_up(const Device& device, const Call& call, HcUpArgs args, const PeerMemory* peers,
               uintptr_t stream) {
  const bool is_usual_token = call.tokens == 1 && call.units == kHcUsualUnits &&
                              args.lowrank_units * kUnitValues == kHcUsualLowrank;
  const Block block(kHcUpThreads, 1, 1, sizeof(unsigned));  // AfterLoads reads that word
  int blocks = ceil_div(args.share_units, kHcUpUnits);
  const std::string stem = peers ? "hc_up_sharded" : "hc_up";
  const std::string kernel = call.kernel(stem + (is_usual_token ? "_token" : "_any"));
  if (peers) {
    const int room = room_for(device, kernel, block, *peers);
    const int wanted = ceil_div(args.partials.tiles * call.tokens * kUnitValues, kHcUpThreads);
    args.receiving_blocks = std::clamp(room / 2, 1, wanted);
    blocks = args.receiving_blocks + std::clamp(room - args.receiving_blocks, 1, blocks);
  }
  device.launch(kernel, {blocks}, block, stream, args);
}

void combine(const InputCapsules& inputs, const py::capsule& combined, uintptr_t stream) {
  Call call(std::get<0>(inputs));
  const HcDownArgs args = call.combine(inputs, combined);
  launch_down(Device::at(Tensor::common_device(call.tensors.all())), call, args, nullptr, stream);
}

// Both launches or neither, since each leaves the other a relay to clear. With `is_share`, the
// block's output is first summed over the ranks.
void mix(const InputCapsules& inputs, const WeightCapsules& weights, const StageCapsules& stages,
         const py::capsule& partials_capsule, const PeerMemory* peers, bool is_share,
         const PartnerRanks& partners, uintptr_t stream) {
  const auto& [norm_capsule, down_capsule, up_capsule, eps] = weights;
  const auto& [combined, normed, lowrank_out, injection, mixed] = stages;
  Call call(std::get<0>(inputs));
  const int tokens = call.tokens, ranks = peers ? peers->ranks() : 1;
  HcDownArgs down = call.combine(inputs, combined);

  const Tensor& norm = call.add(norm_capsule, "norm", {kAny});
  if (norm.size(0) != call.width && norm.size(0) != call.hidden) {
    norm.refuse("be as wide as one stream or as all");
  }
  const Tensor& up_weight = call.add(up_capsule, "up", {call.width, kAny});
  const int lowrank = up_weight.size(1);
  if (lowrank % kUnitValues || lowrank > kHcMaxLowrank) {
    up_weight.refuse("be a multiple of 8 wide, up to 320");
  }
  down.rows = lowrank + (injection ? kHcStreams : 0);
  const int tiles = ceil_div(down.rows, kUnitValues), share_units = call.units / ranks;
  const Tensor& partials = call.tensors.add(
      Tensor(partials_capsule, "partials", kFloat32, {tiles, tokens, kUnitValues * kHcStreams}));
  static_assert(2 * kHcMaxTiles * kHcMaxTokens * kHcStreams / 2 <= kPeerCells);
  if (peers && (kHcStreams % ranks || call.units % ranks ||
                ceil_div(share_units, kHcUpUnits) * kHcUpUnits * tokens > kPeerCells)) {
    throw py::value_error(
        "state must split into whole units over 2 or 4 ranks, and fit the channel");
  }
  if (is_share && (!peers || !down.block_output || call.units > kHcUsualUnits || call.units % 2 ||
                   !call.is_float16())) {
    throw py::value_error("a share must be float16, a multiple of 16 up to 2560, on a channel");
  }

  down.norm_weight = norm.data();
  down.norm_stride = norm.size(0) == call.width ? call.units : 0;
  down.weight = call.add(down_capsule, "down", {down.rows, call.width}).data();
  down.normed = call.add(normed, "normed", {tokens, call.width}).data();
  down.eps = eps;
  down.row_jobs = tiles * kHcStreams / ranks;
  down.partials.values = partials.data();
  down.partials.tiles = tiles;
  down.partials.stream_shift = 2 - ranks / 2;
  HcUpArgs up{down.normed,
              up_weight.data(),
              call.add(lowrank_out, "lowrank", {tokens, lowrank}, 2).data(),
              call.optional(injection, "next injection", {tokens, kHcStreams}, 2),
              call.add(mixed, "mixed", {tokens, call.hidden}, 2).data(),
              lowrank / kUnitValues,
              call.hidden,
              share_units,
              0,
              is_share ? tokens * call.units : 0,
              {}};

  const int index = Tensor::common_device(call.tensors.all());
  if (peers) {
    down.partials.links = peers->links(Lane::kHyperConnection, index);
    down.partials.relays = peers->relays();
  }
  if (is_share) {
    static_assert(kHcMaxTokens * kHcUsualUnits <= kAllReduceCells);
    down.summing_blocks = ceil_div(call.units, 2 * kWarpSize);
    down.sum_links = peers->links(Lane::kAllReduce, index);
    down.partners = peers->partners(partners);
  }
  up.partials = down.partials;
  launch_down(Device::at(index), call, down, peers, stream);
  launch_up(Device::at(index), call, up, peers, stream);
}

const Binding binding([](py::module_& module) {
  module.def_submodule("hc").def("combine", &combine).def("mix", &mix);
});

}  // namespace hc_binding
