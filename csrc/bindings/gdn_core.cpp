#include "sm70/gdn_core.h"

#include <algorithm>
#include <tuple>
#include <vector>

#include "bindings/support/device.h"
#include "bindings/support/tensor.h"

namespace gdn_core_binding {

constexpr int64_t kAny = Tensor::kAnySize;
constexpr auto kStrided = Tensor::Layout::kAnyFirstStride;
constexpr int kMaxSequences = 65535;

using Capsule = py::capsule;
using OptionalCapsule = std::optional<py::capsule>;
// Starts, lengths, tables, accepted, drafts, tokens per slot, and the most tokens of a sequence.
using BatchCapsules =
    std::tuple<Capsule, Capsule, Capsule, OptionalCapsule, OptionalCapsule, int, int>;
// Histories, states, and with room for drafts their gates.
using CacheCapsules = std::tuple<Capsule, Capsule, OptionalCapsule>;
// Taps, the logarithms of the decay rates, and the decay biases.
using LayerCapsules = std::tuple<Capsule, Capsule, Capsule>;

// A layer's cache, and the sizes that it implies.
struct Cache {
  Cache(const CacheCapsules& capsules, TensorList& kept) {
    const auto& [histories_capsule, states_capsule, gates_capsule] = capsules;
    const DType dtype = Tensor::dtype_among(states_capsule, "states", {kFloat32, kFloat16});
    const Tensor& states =
        kept.add({states_capsule, "states", dtype, {kAny, kAny, kAny, kGdnKeySize}, 16, kStrided});
    const int slots = states.size(0);
    const Tensor& histories =
        kept.add({histories_capsule, "histories", kFloat16, {slots, kAny, kAny}, 4, kStrided});
    state_type = dtype.name;
    channels = histories.size(2);
    heads = states.size(1);
    value_size = states.size(2);
    if (value_size % kGdnBlockRows) states.refuse("have values of a multiple of 16");
    const int64_t key_channels = channels - int64_t{heads} * value_size;
    key_heads = key_channels / (2 * kGdnKeySize);
    if (key_channels <= 0 || key_channels % (2 * kGdnKeySize) || heads % key_heads) {
      histories.refuse("have the channels of whole key heads, each for as many value heads");
    }
    const int drafts = histories.size(1) - (kGdnTaps - 1);
    if (drafts < 0) histories.refuse("hold at least 3 inputs");
    if (drafts && !gates_capsule) histories.refuse("come with gates, if it has room for drafts");
    void* const gates =
        drafts ? kept.add({*gates_capsule, "gates", kFloat32, {slots, drafts, heads, 2}, 8}).data()
               : nullptr;
    fields = {histories.data(),      states.data(), gates, histories.first_stride(),
              states.first_stride(), slots,         drafts};
  }

  GdnCache fields;
  std::string state_type;
  int64_t channels;
  int key_heads, heads, value_size;
};

// Gathers the arguments of one launch, a step at a time.
class Call {
 public:
  Call(const BatchCapsules& batch, const CacheCapsules& cache, const LayerCapsules& layer,
       const Capsule& qkv_capsule, const DType& qkv_type) {
    read_cache(cache);
    const Tensor& qkv = kept_.add({qkv_capsule, "qkv", qkv_type, {kAny, channels_}, 16, kStrided});
    args_.qkv = {qkv.data(), qkv.first_stride()};
    read_batch(batch, qkv.size(0));
    const auto& [taps, log_rates, biases] = layer;
    args_.taps = kept_.add({taps, "taps", kFloat16, {channels_, kGdnTaps}}).data();
    args_.log_rates = static_cast<const float*>(
        kept_.add({log_rates, "log rates", kFloat32, {args_.heads}, 4}).data());
    args_.decay_biases = kept_.add({biases, "decay biases", kFloat16, {args_.heads}, 2}).data();
  }

  void convolve(const Capsule& out, uintptr_t stream) {
    constexpr int kMaxShares = 256;
    set_out(out, kFloat32, channels_);
    const int64_t shares = std::min<int64_t>(ceil_div(longest_, kConvolutionTokens), kMaxShares);
    launch("convolve", shares * ceil_div(channels_ / 2, kConvolutionThreads), kConvolutionThreads,
           stream);
  }

  void recur(const Capsule& b, const Capsule& a, const Capsule& out, uintptr_t stream) {
    set_gates(b, a);
    set_out(out, kFloat32, value_width());
    launch("recur_" + state_type_, value_width() / kGdnBlockRows, kGdnBlockRows * kGdnRowLanes,
           stream);
  }

  void step(const Capsule& b, const Capsule& a, const Capsule& z, const Capsule& norm_weight,
            float eps, bool silu, const Capsule& arrivals_capsule, const Capsule& readouts,
            const Capsule& out, uintptr_t stream) {
    if (args_.value_size != kGdnKeySize || longest_ > kStepMaxTokens) {
      throw py::value_error("a step must have square heads, and at most " +
                            std::to_string(kStepMaxTokens) + " tokens of a sequence");
    }
    set_gates(b, a);
    args_.z = rows(z, "z", value_width(), 8);
    args_.norm_weight = kept_.add({norm_weight, "norm weight", kFloat16, {kGdnKeySize}}).data();
    args_.eps = eps;
    args_.silu = silu;
    const Tensor& arrivals = kept_.add({arrivals_capsule, "arrivals", kInt32, {kAny}, 4});
    if (arrivals.size(0) < int64_t{args_.batch.sequences} * (args_.key_heads + args_.heads)) {
      arrivals.refuse("have a counter for each key head and head of each sequence");
    }
    args_.arrivals = static_cast<unsigned*>(arrivals.data());
    args_.readouts = static_cast<float*>(
        kept_.add({readouts, "readouts", kFloat32, {args_.batch.tokens, value_width()}}).data());
    set_out(out, kFloat16, value_width());
    const int blocks = longest_ == 1 ? 1 : kDraftBlocks;
    const char* const drafts = longest_ <= kShortStepTokens ? "drafts_" : "long_drafts_";
    launch((longest_ == 1 ? "step_" : drafts) + state_type_, args_.heads * blocks,
           kStepThreads / blocks, stream);
  }

 private:
  int64_t value_width() const { return int64_t{args_.heads} * args_.value_size; }

  void read_cache(const CacheCapsules& capsules) {
    const Cache cache(capsules, kept_);
    args_.cache = cache.fields;
    args_.key_heads = cache.key_heads;
    args_.heads = cache.heads;
    args_.value_size = cache.value_size;
    state_type_ = cache.state_type;
    channels_ = cache.channels;
  }

  void read_batch(const BatchCapsules& capsules, int tokens) {
    const auto& [starts, lengths_capsule, tables_capsule, accepted, drafts, slot_tokens, longest] =
        capsules;
    const Tensor& tables = kept_.add({tables_capsule, "tables", kInt32, {kAny, kAny}, 4, kStrided});
    const int sequences = tables.size(0);
    if (sequences > kMaxSequences) tables.refuse("have under 2^16 sequences");
    if (slot_tokens < 1 || longest < 1) throw py::value_error("token counts must be positive");
    const auto integers = [&](const OptionalCapsule& capsule, const char* name, int count) {
      return static_cast<const int*>(
          capsule ? kept_.add({*capsule, name, kInt32, {count}, 4}).data() : nullptr);
    };
    args_.batch = {integers(starts, "starts", sequences + 1),
                   integers(lengths_capsule, "lengths", sequences),
                   static_cast<const int*>(tables.data()),
                   integers(accepted, "accepted", sequences),
                   integers(drafts, "drafts", sequences),
                   tables.first_stride(),
                   int(tables.size(1)),
                   slot_tokens,
                   sequences,
                   tokens};
    longest_ = longest;
  }

  TokenRows rows(const Capsule& capsule, const char* name, int64_t width, int alignment) {
    const Tensor& tensor =
        kept_.add({capsule, name, kFloat16, {args_.batch.tokens, width}, alignment, kStrided});
    return {tensor.data(), tensor.first_stride()};
  }

  void set_gates(const Capsule& b, const Capsule& a) {
    args_.b = rows(b, "b", args_.heads, 2);
    args_.a = rows(a, "a", args_.heads, 2);
  }

  void set_out(const Capsule& out, const DType& dtype, int64_t width) {
    args_.out = kept_.add({out, "out", dtype, {args_.batch.tokens, width}, 8}).data();
  }

  void launch(const std::string& kernel, int64_t blocks, int threads, uintptr_t stream) const {
    Device::at(Tensor::common_device(kept_.all()))
        .launch("gdn_core_" + kernel, {blocks, args_.batch.sequences}, threads, stream, args_);
  }

  TensorList kept_;
  GdnArgs args_{};
  std::string state_type_;
  int64_t channels_, longest_;
};

// An entry point that takes the constructor's arguments, and then the method's.
template <class... Others>
auto entry_point(void (Call::*method)(Others...), DType qkv_type) {
  return [=](const BatchCapsules& batch, const CacheCapsules& cache, const LayerCapsules& layer,
             const Capsule& qkv,
             Others... others) { (Call(batch, cache, layer, qkv, qkv_type).*method)(others...); };
}

// All the layers of a model, checked once, since each step replays them. The caller keeps their
// tensors alive.
class Replay {
 public:
  // Each layer's cache, taps and tables.
  explicit Replay(const std::vector<std::tuple<CacheCapsules, Capsule, Capsule>>& layers) {
    if (layers.empty()) throw py::value_error("layers must not be empty");
    TensorList kept;
    for (const auto& [cache_capsules, taps, tables_capsule] : layers) {
      const Cache cache(cache_capsules, kept);
      const GdnCache& own = cache.fields;
      const Tensor& tables =
          kept.add({tables_capsule, "tables", kInt32, {kAny, kAny}, 4, kStrided});
      const auto sizes =
          std::make_tuple(cache.state_type, own.history_stride, own.state_stride,
                          tables.first_stride(), tables.size(0), tables.size(1), own.slots,
                          own.max_drafts, cache.key_heads, cache.heads, cache.value_size);
      auto shared = std::tie(state_type_, args_.history_stride, args_.state_stride,
                             args_.table_stride, args_.request_count, args_.table_size, args_.slots,
                             args_.max_drafts, args_.key_heads, args_.heads, args_.value_size);
      if (layers_.empty()) shared = sizes;
      if (shared != sizes) throw py::value_error("layers must agree in their sizes and strides");
      layers_.push_back({own.histories, own.states, own.gates,
                         kept.add({taps, "taps", kFloat16, {cache.channels, kGdnTaps}}).data(),
                         static_cast<const int*>(tables.data())});
    }
    device_ = Tensor::common_device(kept.all());
  }

  void run(const Capsule& requests_capsule, const Capsule& accepted_capsule,
           const OptionalCapsule& columns_capsule, const OptionalCapsule& lengths_capsule,
           int slot_tokens, uintptr_t stream) const {
    GdnReplayArgs args = args_;
    const Tensor requests(requests_capsule, "requests", kInt64, {kAny}, 8);
    const Tensor accepted(accepted_capsule, "accepted", kInt32, {args.request_count}, 4);
    const OptionalTensor columns(columns_capsule, "columns", kInt32, {args.request_count}, 4);
    const OptionalTensor lengths(lengths_capsule, "lengths", kInt32, {args.request_count}, 4);
    if (requests.size(0) > kMaxSequences) requests.refuse("be under 2^16");
    if (slot_tokens < 1) throw py::value_error("token counts must be positive");
    if (Tensor::common_device({&requests, &accepted, columns.get(), lengths.get()}) != device_) {
      requests.refuse("be on the layers' device");
    }
    args.requests = static_cast<const long long*>(requests.data());
    args.accepted = static_cast<const int*>(accepted.data());
    args.columns = static_cast<const int*>(columns.data());
    args.lengths = static_cast<const int*>(lengths.data());
    args.slot_tokens = slot_tokens;
    for (size_t first = 0; first < layers_.size(); first += kReplayLayers) {
      const int64_t count = std::min<size_t>(layers_.size() - first, kReplayLayers);
      std::copy_n(layers_.begin() + first, count, args.layers);
      Device::at(device_).launch("gdn_core_replay_" + state_type_,
                                 {count * args.heads, requests.size(0)}, kReplayThreads, stream,
                                 args);
    }
  }

 private:
  GdnReplayArgs args_{};
  std::vector<GdnReplayLayer> layers_;
  std::string state_type_;
  int device_;
};

const Binding binding([](py::module_& module) {
  py::module_ core = module.def_submodule("gdn_core");
  core.def("convolve", entry_point(&Call::convolve, kFloat16));
  core.def("recur", entry_point(&Call::recur, kFloat32));
  core.def("step", entry_point(&Call::step, kFloat16));
  py::class_<Replay>(core, "Replay")
      .def(py::init<const std::vector<std::tuple<CacheCapsules, Capsule, Capsule>>&>())
      .def("run", &Replay::run);
});

}  // namespace gdn_core_binding
