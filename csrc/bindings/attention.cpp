// The copies into and out of the cache, and the softmax of prefill.
#include "sm70/attention.h"

#include "bindings/support/cache.h"

namespace attention_binding {

constexpr int64_t kAny = Tensor::kAnySize;
constexpr auto kStrided = Tensor::Layout::kAnyFirstStride;

void write_cache(const CacheCapsules& cache_capsules, const py::capsule& keys_capsule,
                 const py::capsule& values_capsule, const py::capsule& slots_capsule,
                 uintptr_t stream) {
  const Cache cache(cache_capsules);
  const Tensor slots(slots_capsule, "slots", kInt64, {kAny}, 8);
  const std::initializer_list<int64_t> shape{slots.size(0), cache.kv_heads(), cache.head_size()};
  const Tensor keys(keys_capsule, "keys", kFloat16, shape, 16, kStrided);
  const Tensor values(values_capsule, "values", kFloat16, shape, 16, kStrided);
  cache.device_with({&slots, &keys, &values})
      .launch("attention_write_" + cache.type(), cache.copy_grid(slots.size(0)), kCopyThreads,
              stream,
              CacheWriteArgs{cache.paged(),
                             {keys.data(), values.data()},
                             {keys.first_stride(), values.first_stride()},
                             static_cast<const long long*>(slots.data()),
                             int(slots.size(0))});
}

void gather_cache(const CacheCapsules& cache_capsules, const py::capsule& table_capsule, int first,
                  int length, const py::capsule& out_capsule, uintptr_t stream) {
  const Cache cache(cache_capsules);
  const Tensor table(table_capsule, "table", kInt32, {kAny}, 4);
  const Tensor out(out_capsule, "out", kFloat16, {2, kAny, cache.kv_heads(), cache.head_size()});
  if (first < 0 || first >= length || length > table.size(0) * cache.block_size()) {
    table.refuse("cover the tokens to gather");
  }
  cache.device_with({&table, &out})
      .launch("attention_gather_" + cache.type(), cache.copy_grid(out.size(1)), kCopyThreads,
              stream,
              CacheGatherArgs{cache.paged(), static_cast<const int*>(table.data()), out.data(),
                              first, int(out.size(1)), length});
}

// `scores` are those of the last rows of `sums` and `stats`.
void softmax(const CacheCapsules& cache_capsules, const py::capsule& scores_capsule,
             const py::capsule& sums_capsule, const py::capsule& stats_capsule, int group,
             int first_seen, float scale, bool is_first, uintptr_t stream) {
  const Cache cache(cache_capsules);
  const Tensor sums(sums_capsule, "sums", kFloat32, {cache.kv_heads(), kAny, cache.head_size()});
  const Tensor stats(stats_capsule, "stats", kFloat32, {cache.kv_heads(), sums.size(1), 2}, 8);
  const Tensor scores(scores_capsule, "scores", kFloat32, {cache.kv_heads(), kAny, kAny});
  const int rows = scores.size(1), keys = scores.size(2);
  if (rows > sums.size(1)) scores.refuse("have no more rows than the sums");
  if (keys % 4 || keys > kSoftmaxMaxKeys || int64_t{cache.kv_heads()} * rows * keys > INT32_MAX) {
    scores.refuse("be under 2^31, in rows of a multiple of 4 up to " +
                  std::to_string(kSoftmaxMaxKeys));
  }
  if (group < 1 || !(scale > 0)) throw py::value_error("group and scale must be positive");
  const auto floats = [](const Tensor& tensor) { return static_cast<float*>(tensor.data()); };
  const int threads = ceil_div(keys / 4, kSoftmaxPieces * kWarpSize) * kWarpSize;
  cache.device_with({&scores, &sums, &stats})
      .launch(
          "attention_softmax_" + cache.type(), {rows, cache.kv_heads()}, threads, stream,
          SoftmaxArgs{cache.paged(), floats(scores), floats(sums), floats(stats), int(sums.size(1)),
                      int(sums.size(1)) - rows, keys / 4, group, first_seen, scale, is_first});
}

const Binding binding([](py::module_& module) {
  py::module_ attention = module.def_submodule("attention");
  attention.def("write", &write_cache);
  attention.def("gather", &gather_cache);
  attention.def("softmax", &softmax);
});

}  // namespace attention_binding
