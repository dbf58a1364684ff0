#include "sm70/rotary.h"

#include "bindings/support/cache.h"
#include "bindings/support/rope.h"

namespace rotary_binding {

constexpr int64_t kAny = Tensor::kAnySize;
constexpr auto kStrided = Tensor::Layout::kAnyFirstStride;

// Gathers the arguments of one launch, a step at a time.
class Call {
 public:
  explicit Call(const py::capsule& queries_capsule) {
    const Tensor& queries = keep({queries_capsule, "queries", kFloat16, {kAny, kAny, kAny}});
    tokens_ = queries.size(0);
    args_.queries = queries.data();
    args_.heads = queries.size(1);
    args_.head_size = queries.size(2);
    if (args_.head_size % kUnitValues || args_.head_size > kWarpSize * kUnitValues) {
      queries.refuse("have heads of a multiple of 8 values, up to 256");
    }
  }

  // For keys and values alone.
  Call(int64_t tokens, int head_size) : tokens_(tokens) { args_.head_size = head_size; }

  void add_keys(const py::capsule& capsule) {
    const Tensor& keys = keep({capsule, "keys", kFloat16, {tokens_, kAny, args_.head_size}});
    args_.keys = keys.data();
    args_.kv_heads = keys.size(1);
  }

  void add_cache(const Cache& cache, const py::capsule& slots_capsule) {
    if (cache.head_size() != args_.head_size) {
      throw py::value_error("the cache's heads must be as wide as the queries'");
    }
    const Tensor& slots = keep({slots_capsule, "slots", kInt64, {kAny}, 8});
    args_.cache = cache.paged();
    args_.kv_heads = cache.kv_heads();
    args_.slots = static_cast<const long long*>(slots.data());
    args_.slot_count = slots.size(0);
  }

  // After the keys or the cache.
  void add_norm(const py::capsule& projected, const HeadNormCapsules& norms,
                const std::optional<py::capsule>& gates) {
    const int64_t size = args_.head_size;
    const int64_t width = ((gates ? 2 : 1) * args_.heads + 2 * args_.kv_heads) * size;
    const Tensor& rows = keep({projected, "projected", kFloat16, {tokens_, width}, 16, kStrided});
    args_.projected = rows.data();
    args_.token_units = rows.first_stride() / kUnitValues;
    args_.norm_weights[0] = keep({std::get<0>(norms), "query weight", kFloat16, {size}}).data();
    args_.norm_weights[1] = keep({std::get<1>(norms), "key weight", kFloat16, {size}}).data();
    args_.eps = std::get<2>(norms);
    if (gates) args_.gates = keep({*gates, "gates", kFloat16, {tokens_, args_.heads, size}}).data();
  }

  void add_rotation(const RotationCapsules& capsules) {
    args_.rope = read_rope(capsules, tokens_, args_.head_size, kept_);
  }

  void launch(const std::string& kernel, uintptr_t stream, const Cache* cache = nullptr) const {
    const std::vector<const Tensor*>& tensors = kept_.all();
    (cache ? cache->device_with(tensors) : Device::at(Tensor::common_device(tensors)))
        .launch(kernel, {tokens_, ceil_div(args_.heads + args_.kv_heads, kRotaryWarps)},
                kRotaryWarps * kWarpSize, stream, args_);
  }

 private:
  const Tensor& keep(Tensor tensor) { return kept_.add(std::move(tensor)); }

  TensorList kept_;
  RotaryArgs args_{};
  int64_t tokens_;
};

void norm(const py::capsule& projected, const HeadNormCapsules& norms, const py::capsule& queries,
          const py::capsule& gates, const py::capsule& keys, uintptr_t stream) {
  Call call(queries);
  call.add_keys(keys);
  call.add_norm(projected, norms, gates);
  call.launch("rotary_norm", stream);
}

void turn(const RotationCapsules& rotation, const py::capsule& queries, const py::capsule& keys,
          uintptr_t stream) {
  Call call(queries);
  call.add_keys(keys);
  call.add_rotation(rotation);
  call.launch("rotary_turn", stream);
}

void fused(const py::capsule& projected, const HeadNormCapsules& norms,
           const RotationCapsules& rotation, const CacheCapsules& cache_capsules,
           const py::capsule& slots, const std::optional<py::capsule>& queries,
           const std::optional<py::capsule>& gates, uintptr_t stream) {
  const Cache cache(cache_capsules);
  const int64_t tokens =
      Tensor(projected, "projected", kFloat16, {kAny, kAny}, 16, kStrided).size(0);
  Call call = queries ? Call(*queries) : Call(tokens, cache.head_size());
  call.add_cache(cache, slots);
  call.add_norm(projected, norms, gates);
  call.add_rotation(rotation);
  call.launch("rotary_fused_" + cache.type(), stream, &cache);
}

const Binding binding([](py::module_& module) {
  py::module_ rotary = module.def_submodule("rotary");
  rotary.def("norm", &norm);
  rotary.def("turn", &turn);
  rotary.def("fused", &fused);
});

}  // namespace rotary_binding
