#include "sm70/hc.h"

#include <algorithm>
#include <deque>

#include "bindings/support/device.h"
#include "bindings/support/peer_memory.h"

namespace {

using OptionalCapsule = std::optional<py::capsule>;
constexpr int64_t kAny = Tensor::kAnySize;
constexpr int kMaxLowrank = kHcUpLanes * kHcUpUnits * kUnitValues;

// A [tokens, streams x hidden] tensor, which gives a call its dtype and sizes.
struct Streams : Tensor {
  Streams(const py::capsule& capsule, const std::string& name)
      : Streams(capsule, name, dtype_among(capsule, name, {kFloat16, kBfloat16})) {}

  Streams(const py::capsule& capsule, const std::string& name, DType type)
      : Tensor(capsule, name, type, {kAny, kAny}),
        dtype(type),
        tokens(size(0)),
        width(size(1)),
        hidden(width / kHcStreams),
        units(hidden / kUnitValues) {
    if (tokens > kHcMaxTokens) refuse("have at most " + std::to_string(kHcMaxTokens) + " rows");
    if (width % (kHcStreams * kUnitValues) || units > kHcMaxThreads) {
      refuse("hold 4 streams of a multiple of 8 values, up to 8192");
    }
  }

  std::string kernel(const std::string& stage) const { return stage + dtype.name; }
  int threads() const { return ceil_div(units, kWarpSize) * kWarpSize; }

  DType dtype;
  int tokens, width, hidden, units;
};

// Block output, injection and weight, eps, and the outputs `combined` and `normed`.
using NormCapsules = std::tuple<OptionalCapsule, OptionalCapsule, OptionalCapsule, float,
                                OptionalCapsule, OptionalCapsule>;
// Rows of the low-rank and the injection weight, such as one rank's, and an output for each.
using DownCapsules = std::tuple<py::capsule, OptionalCapsule, py::capsule, OptionalCapsule>;
// The tensors of a call. They are checked for their device last, and a deque does not move them.
using Tensors = std::deque<OptionalTensor>;

const Device& device_of(const Streams& streams, const Tensors& others) {
  std::vector<const Tensor*> all{&streams};
  for (const OptionalTensor& tensor : others) all.push_back(tensor.get());
  return Device::at(Tensor::common_device(all));
}

HcNormArgs norm_args(const Streams& state, const NormCapsules& capsules, Tensors& tensors) {
  const auto& [output_capsule, injection_capsule, weight_capsule, eps, combined_capsule,
               normed_capsule] = capsules;
  const auto read = [&](const OptionalCapsule& capsule, const char* name,
                        std::initializer_list<int64_t> shape, int alignment = 16) {
    return tensors.emplace_back(capsule, name, state.dtype, shape, alignment).data();
  };
  if (!output_capsule != !combined_capsule || !weight_capsule != !normed_capsule) {
    throw py::value_error("block_output and combined, and weight and normed, must come together");
  }
  const void* const weight = read(weight_capsule, "weight", {kAny});
  const int64_t weights = weight ? tensors.back().get()->size(0) : state.width;
  if (weights != state.width && weights != state.hidden) {
    throw py::value_error("weight must be as wide as one stream or as all");
  }
  return {state.data(),
          read(output_capsule, "block_output", {state.tokens, state.hidden}),
          read(injection_capsule, "injection", {state.tokens, kHcStreams}, 2),
          weight,
          read(combined_capsule, "combined", {state.tokens, state.width}),
          read(normed_capsule, "normed", {state.tokens, state.width}),
          state.units,
          weights == state.width ? state.units : 0,
          eps};
}

HcDownArgs down_args(const Streams& streams, const DownCapsules& capsules, Tensors& tensors) {
  const auto& [lowrank_weight, injection_weight, lowrank, injection] = capsules;
  if (!injection_weight != !injection)
    throw py::value_error("injection_weight and injection must come together");
  // The weight, its rows, and its output.
  const auto read = [&](const OptionalCapsule& weight, const OptionalCapsule& out,
                        const std::string& name) {
    using Shape = std::initializer_list<int64_t>;
    const OptionalTensor& rows =
        tensors.emplace_back(weight, name + "_weight", streams.dtype, Shape{kAny, streams.width});
    const int count = weight ? rows.get()->size(0) : 0;
    if (count > kMaxLowrank) rows.get()->refuse("have at most 320 rows");
    return std::tuple(
        rows.data(), count,
        tensors.emplace_back(out, name, streams.dtype, Shape{streams.tokens, count}, 2).data());
  };
  HcDownArgs args{};
  std::tie(args.lowrank_weight, args.lowrank_rows, args.lowrank) =
      read(lowrank_weight, lowrank, "lowrank");
  std::tie(args.injection_weight, args.injection_rows, args.injection) =
      read(injection_weight, injection, "injection");
  args.stream_units = streams.units;
  return args;
}

// The combine and the norm, whichever has its output given, and then any down projection.
void norm_down(const py::capsule& state_capsule, const NormCapsules& norm_capsules,
               const std::optional<DownCapsules>& down_capsules, uintptr_t stream) {
  const Streams state(state_capsule, "state");
  Tensors tensors;
  const HcNormArgs norm = norm_args(state, norm_capsules, tensors);
  HcDownArgs down = down_capsules ? down_args(state, *down_capsules, tensors) : HcDownArgs{};
  if (down_capsules && !norm.normed) throw py::value_error("a down projection must follow a norm");
  const Device& device = device_of(state, tensors);

  down.normed = norm.normed;
  const int rows = down.lowrank_rows + down.injection_rows, threads = state.threads();
  if (rows && state.tokens == 1 && threads <= kHcFusedThreads) {
    // As few rows a block as leave no SM with two blocks, among the kernels that there are.
    const int wanted = ceil_div(rows, device.sm_count()), block_rows = wanted > 3 ? 5 : wanted;
    device.launch(state.kernel("hc_norm_down" + std::to_string(block_rows) + "_"),
                  {ceil_div(rows, block_rows)}, {threads, 2}, stream, HcNormDownArgs{norm, down});
    return;
  }
  device.launch(state.kernel("hc_norm_"), {state.tokens * kHcStreams}, threads, stream, norm);
  if (rows) device.launch(state.kernel("hc_down_"), {state.tokens, rows}, threads, stream, down);
}

void gather(const py::capsule& lowrank_share_capsule,
            const OptionalCapsule& injection_share_capsule, const py::capsule& lowrank_capsule,
            const OptionalCapsule& injection_capsule, const PeerMemory& peers, uintptr_t stream) {
  const DType dtype =
      Tensor::dtype_among(lowrank_share_capsule, "lowrank_share", {kFloat16, kBfloat16});
  const Tensor share(lowrank_share_capsule, "lowrank_share", dtype, {kAny, kAny});
  const int tokens = share.size(0), ranks = peers.ranks(), injections = kHcStreams / ranks;
  if (tokens > kHcMaxTokens || share.size(1) % kUnitValues || share.size(1) * ranks > kMaxLowrank ||
      kHcStreams % ranks) {
    share.refuse("be whole units of at most 8 tokens and a low rank of 320, on 2 or 4 ranks");
  }
  const Tensor lowrank(lowrank_capsule, "lowrank", dtype, {tokens, share.size(1) * ranks}, 2);
  const OptionalTensor injection_share(injection_share_capsule, "injection_share", dtype,
                                       {tokens, injections}, 2);
  const OptionalTensor injection(injection_capsule, "injection", dtype, {tokens, kHcStreams}, 2);
  if (!injection_share.get() != !injection.get()) {
    throw py::value_error("injection_share and injection must come together");
  }
  const int index =
      Tensor::common_device({&share, &lowrank, injection_share.get(), injection.get()});

  const int units = share.size(1) / kUnitValues;
  Device::at(index).launch(
      "hc_gather", {tokens}, (units + bool(injection.get())) * ranks, stream,
      HcGatherArgs{share.data(), injection_share.data(), lowrank.data(), injection.data(), units,
                   injections, peers.links(Lane::kHyperConnection, index)});
}

void up(const py::capsule& lowrank_capsule, const py::capsule& normed_capsule,
        const py::capsule& up_capsule, const py::capsule& mixed_capsule, const PeerMemory* peers,
        uintptr_t stream) {
  const Streams normed(normed_capsule, "normed");
  const Tensor lowrank(lowrank_capsule, "lowrank", normed.dtype, {normed.tokens, kAny});
  if (lowrank.size(1) % kUnitValues || lowrank.size(1) > kMaxLowrank) {
    lowrank.refuse("be a multiple of 8 wide, up to 320");
  }
  const Tensor weight(up_capsule, "up", normed.dtype, {normed.width, lowrank.size(1)});
  const Tensor mixed(mixed_capsule, "mixed", normed.dtype, {normed.tokens, normed.hidden}, 2);
  const int index = Tensor::common_device({&lowrank, &normed, &weight, &mixed});
  const Device& device = Device::at(index);

  const PeerLinks links =
      peers ? peers->links(Lane::kHyperConnection, index) : PeerLinks{{}, {}, {}, {}, 0, 1};
  if (normed.units % links.ranks) normed.refuse("split into whole units over the ranks");
  static_assert(kHcMaxTokens * kHcMaxThreads / 2 <= kPeerCells);
  const int tiles = normed.units / links.ranks;
  const HcUpArgs args{lowrank.data(),
                      normed.data(),
                      weight.data(),
                      mixed.data(),
                      int(lowrank.size(1) / kUnitValues),
                      normed.hidden,
                      normed.tokens,
                      tiles,
                      links};
  if (!peers && normed.tokens == 1) {
    // Small blocks share the columns out over the SMs more evenly.
    constexpr int kWarps = 4;
    return device.launch(normed.kernel("hc_up_single_"), {normed.hidden / kWarps},
                         kWarps * kWarpSize, stream, args);
  }
  // Blocks that wait for a peer must all be resident, and leave half the card to the other lane.
  const std::string kernel = normed.kernel(normed.tokens == 1 ? "hc_up_token_" : "hc_up_batch_");
  const int room =
      peers ? device.resident_blocks(kernel, kHcUpThreads) / (2 * peers->cohabitants()) : tiles;
  device.launch(kernel, {std::clamp(room, 1, tiles)}, kHcUpThreads, stream, args);
}

const Binding binding([](py::module_& module) {
  module.def_submodule("hc").def("norm_down", &norm_down).def("gather", &gather).def("up", &up);
});

}  // namespace
