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

// A module's down weight: the low-rank rows, then one for each stream unless it is a final mixer.
struct DownWeight : Tensor {
  DownWeight(const py::capsule& capsule, const Streams& streams, int lowrank,
             const PeerMemory* peers)
      : Tensor(capsule, "down", streams.dtype, {kAny, streams.width}) {
    const int rank = peers ? peers->rank() : 0, ranks = peers ? peers->ranks() : 1;
    if (lowrank <= 0 || lowrank > kMaxLowrank || lowrank % (kUnitValues * ranks) ||
        kHcStreams % ranks) {
      throw py::value_error("the low rank must be at most 320, in whole units on 1, 2 or 4 ranks");
    }
    if (size(0) != lowrank && size(0) != lowrank + kHcStreams) {
      refuse("have the low rank's rows, and 4 more or none");
    }
    row_bytes = 2 * streams.width;
    lowrank_rows = lowrank / ranks;
    injection_rows = (size(0) - lowrank) / ranks;
    lowrank_share = static_cast<const char*>(data()) + rank * lowrank_rows * row_bytes;
    injection_share =
        static_cast<const char*>(data()) + (lowrank + rank * injection_rows) * row_bytes;
  }

  const char *lowrank_share, *injection_share;  // this rank's rows
  int lowrank_rows, injection_rows, row_bytes;
};

// What does not fit half of L2 would evict what came before it.
Prefetch within_l2(Prefetch runs, const Device& device) {
  int room = device.l2_bytes() / 2;
  for (int& bytes : runs.bytes) room -= bytes = std::min(bytes, room);
  return runs;
}

HcNormArgs combine_args(const Streams& state, const OptionalCapsule& output_capsule,
                        const OptionalCapsule& injection_capsule,
                        const OptionalCapsule& combined_capsule,
                        std::initializer_list<const Tensor*> others) {
  const OptionalTensor output(output_capsule, "block_output", state.dtype,
                              {state.tokens, state.hidden});
  const OptionalTensor injection(injection_capsule, "injection", state.dtype,
                                 {state.tokens, kHcStreams}, 2);
  const OptionalTensor combined(combined_capsule, "combined", state.dtype,
                                {state.tokens, state.width});
  if (!output.get() != !combined.get()) {
    throw py::value_error("block_output and combined must be given together");
  }
  std::vector<const Tensor*> tensors{&state, output.get(), injection.get(), combined.get()};
  tensors.insert(tensors.end(), others);
  Tensor::common_device(tensors);

  HcNormArgs args{};
  args.state = state.data();
  args.block_output = output.data();
  args.injection = injection.data();
  args.combined = combined.data();
  args.rows = state.tokens * kHcStreams;
  args.stream_units = state.units;
  return args;
}

void combine(const py::capsule& state_capsule, const py::capsule& output_capsule,
             const OptionalCapsule& injection_capsule, const py::capsule& combined_capsule,
             uintptr_t stream) {
  const Streams state(state_capsule, "state");
  const HcNormArgs args =
      combine_args(state, output_capsule, injection_capsule, combined_capsule, {});
  Device::at(Tensor::common_device({&state}))
      .launch(state.kernel("hc_norm_"), {args.rows}, state.threads(), stream, args);
}

void norm(const py::capsule& state_capsule, const OptionalCapsule& output_capsule,
          const OptionalCapsule& injection_capsule, const py::capsule& weight_capsule, float eps,
          const py::capsule& down_capsule, int lowrank, const OptionalCapsule& combined_capsule,
          const py::capsule& normed_capsule, const PeerMemory* peers, uintptr_t stream) {
  const Streams state(state_capsule, "state");
  const Tensor weight(weight_capsule, "weight", state.dtype, {kAny});
  if (weight.size(0) != state.width && weight.size(0) != state.hidden) {
    weight.refuse("be as wide as one stream or as all");
  }
  const DownWeight down(down_capsule, state, lowrank, peers);
  const Tensor normed(normed_capsule, "normed", state.dtype, {state.tokens, state.width});
  HcNormArgs args = combine_args(state, output_capsule, injection_capsule, combined_capsule,
                                 {&weight, &down, &normed});
  const Device& device = Device::at(Tensor::common_device({&state}));

  args.weight = weight.data();
  args.weight_stride = weight.size(0) == state.width ? state.units : 0;
  args.eps = eps;
  args.normed = normed.data();
  args.down_weight =
      within_l2({{down.injection_share, down.lowrank_share},
                 {down.injection_rows * down.row_bytes, down.lowrank_rows * down.row_bytes}},
                device);
  device.launch(state.kernel("hc_norm_"), {args.rows + device.sm_count()}, state.threads(), stream,
                args);
}

// With peers, `lowrank` and `injection` are this rank's shares.
void down(const py::capsule& normed_capsule, const py::capsule& down_capsule,
          const py::capsule& up_capsule, const py::capsule& lowrank_capsule,
          const OptionalCapsule& injection_capsule, const PeerMemory* peers, uintptr_t stream) {
  const Streams normed(normed_capsule, "normed");
  const Tensor up(up_capsule, "up", normed.dtype, {normed.width, kAny});
  const DownWeight weight(down_capsule, normed, up.size(1), peers);
  const Tensor lowrank(lowrank_capsule, "lowrank", normed.dtype,
                       {normed.tokens, weight.lowrank_rows}, 2);
  if (injection_capsule.has_value() != (weight.injection_rows > 0)) {
    throw py::value_error("injection must be given if and only if down has rows for it");
  }
  const OptionalTensor injection(injection_capsule, "injection", normed.dtype,
                                 {normed.tokens, weight.injection_rows}, 2);
  const Device& device =
      Device::at(Tensor::common_device({&normed, &weight, &up, &lowrank, injection.get()}));

  const int rank = peers ? peers->rank() : 0,
            columns = normed.hidden / (peers ? peers->ranks() : 1);
  const int row_bytes = 2 * up.size(1);
  Prefetch up_rows;
  for (int run = 0; run < kHcStreams; ++run) {
    up_rows.starts[run] =
        static_cast<const char*>(up.data()) + (run * normed.hidden + rank * columns) * row_bytes;
    up_rows.bytes[run] = columns * row_bytes;
  }
  device.launch(normed.kernel("hc_down_"),
                {normed.tokens, weight.lowrank_rows + weight.injection_rows}, normed.threads(),
                stream,
                HcDownArgs{normed.data(), weight.lowrank_share, weight.injection_share,
                           lowrank.data(), injection.data(), weight.lowrank_rows,
                           weight.injection_rows, normed.units, within_l2(up_rows, device)});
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
    throw py::value_error("injection_share and injection must be given together");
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
      .def("combine", &combine)
      .def("norm", &norm)
      .def("down", &down)
      .def("gather", &gather)
      .def("up", &up);
});

}  // namespace
