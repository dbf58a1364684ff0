#include "sm70/hc.h"

#include <algorithm>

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

  std::string kernel(const char* stage) const { return stage + std::string(dtype.name); }
  int threads() const { return ceil_div(units, kWarpSize) * kWarpSize; }

  DType dtype;
  int tokens, width, hidden, units;
};

// The combine, the norm, or both: whichever has its output given.
void norm(const py::capsule& state_capsule, const OptionalCapsule& output_capsule,
          const OptionalCapsule& injection_capsule, const OptionalCapsule& weight_capsule,
          float eps, const OptionalCapsule& combined_capsule, const OptionalCapsule& normed_capsule,
          uintptr_t stream) {
  const Streams state(state_capsule, "state");
  const DType dtype = state.dtype;
  const OptionalTensor output(output_capsule, "block_output", dtype, {state.tokens, state.hidden});
  const OptionalTensor injection(injection_capsule, "injection", dtype, {state.tokens, kHcStreams},
                                 2);
  const OptionalTensor weight(weight_capsule, "weight", dtype, {kAny});
  const OptionalTensor combined(combined_capsule, "combined", dtype, {state.tokens, state.width});
  const OptionalTensor normed(normed_capsule, "normed", dtype, {state.tokens, state.width});
  if (!output.get() != !combined.get() || !weight.get() != !normed.get()) {
    throw py::value_error("block_output and combined, and weight and normed, must come together");
  }
  const bool shares_weight = weight.get() && weight.get()->size(0) != state.width;
  if (shares_weight && weight.get()->size(0) != state.hidden) {
    weight.get()->refuse("be as wide as one stream or as all");
  }
  const Device& device = Device::at(Tensor::common_device(
      {&state, output.get(), injection.get(), weight.get(), combined.get(), normed.get()}));

  device.launch(
      state.kernel("hc_norm_"), {state.tokens * kHcStreams}, state.threads(), stream,
      HcNormArgs{state.data(), output.data(), injection.data(), weight.data(), combined.data(),
                 normed.data(), state.units, shares_weight ? 0 : state.units, eps});
}

// Takes any rows of the two weights, such as one rank's. A final mixer has no injection.
void down(const py::capsule& normed_capsule, const py::capsule& lowrank_weight_capsule,
          const OptionalCapsule& injection_weight_capsule, const py::capsule& lowrank_capsule,
          const OptionalCapsule& injection_capsule, uintptr_t stream) {
  const Streams normed(normed_capsule, "normed");
  const DType dtype = normed.dtype;
  const Tensor lowrank_weight(lowrank_weight_capsule, "lowrank_weight", dtype,
                              {kAny, normed.width});
  const OptionalTensor injection_weight(injection_weight_capsule, "injection_weight", dtype,
                                        {kAny, normed.width});
  const int rows = lowrank_weight.size(0);
  const int injection_rows = injection_weight.get() ? injection_weight.get()->size(0) : 0;
  if (rows > kMaxLowrank || injection_rows > kHcStreams)
    lowrank_weight.refuse("have up to 320 rows, and the injection's 4");
  if (injection_capsule.has_value() != (injection_rows > 0)) {
    throw py::value_error("injection_weight and injection must come together");
  }
  const Tensor lowrank(lowrank_capsule, "lowrank", dtype, {normed.tokens, rows}, 2);
  const OptionalTensor injection(injection_capsule, "injection", dtype,
                                 {normed.tokens, injection_rows}, 2);
  const Device& device = Device::at(Tensor::common_device(
      {&normed, &lowrank_weight, injection_weight.get(), &lowrank, injection.get()}));

  device.launch(normed.kernel("hc_down_"), {normed.tokens, rows + injection_rows}, normed.threads(),
                stream,
                HcDownArgs{normed.data(), lowrank_weight.data(), injection_weight.data(),
                           lowrank.data(), injection.data(), rows, injection_rows, normed.units});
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

  const std::string kernel = normed.kernel("hc_up_");
  const PeerLinks links =
      peers ? peers->links(Lane::kHyperConnection, index) : PeerLinks{{}, {}, {}, {}, 0, 1};
  if (normed.units % links.ranks) normed.refuse("split into whole units over the ranks");
  static_assert(kHcMaxTokens * kHcMaxThreads / 2 <= kPeerCells);
  const int tiles = normed.units / links.ranks;
  // Blocks that wait for a peer must all be resident, and leave half the card to the other lane.
  const int room =
      peers ? device.resident_blocks(kernel, kHcUpThreads) / (2 * peers->cohabitants()) : tiles;
  device.launch(
      kernel, {std::clamp(room, 1, tiles)}, kHcUpThreads, stream,
      HcUpArgs{lowrank.data(), normed.data(), weight.data(), mixed.data(),
               int(lowrank.size(1) / kUnitValues), normed.hidden, normed.tokens, tiles, links});
}

const Binding binding([](py::module_& module) {
  module.def_submodule("hc")
      .def("norm", &norm)
      .def("down", &down)
      .def("gather", &gather)
      .def("up", &up);
});

}  // namespace
