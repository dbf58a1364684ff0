#include "sm70/attention.h"

#include <algorithm>

#include "bindings/support/cache.h"

namespace {

constexpr int64_t kAny = Tensor::kAnySize;
constexpr auto kStrided = Tensor::Layout::kAnyFirstStride;
constexpr int kMaxGridRows = 65535;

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
                  const py::capsule& out_capsule, uintptr_t stream) {
  const Cache cache(cache_capsules);
  const Tensor table(table_capsule, "table", kInt32, {kAny}, 4);
  const Tensor out(out_capsule, "out", kFloat16, {2, kAny, cache.kv_heads(), cache.head_size()});
  if (first < 0 || first + out.size(1) > table.size(0) * cache.block_size()) {
    table.refuse("cover the tokens to gather");
  }
  cache.device_with({&table, &out})
      .launch("attention_gather_" + cache.type(), cache.copy_grid(out.size(1)), kCopyThreads,
              stream,
              CacheGatherArgs{cache.paged(), static_cast<const int*>(table.data()), out.data(),
                              first, int(out.size(1))});
}

// The tile that wastes the fewest heads, counting a tile's loads and conversions as one more.
int tile_for(int group) {
  const auto cost = [&](int tile) { return ceil_div(group, tile) * (tile + 1); };
  return std::min({6, 4, 2}, [&](int a, int b) { return cost(a) < cost(b); });
}

// With `by_address`, the tables are the indexer's.
void decode(const CacheCapsules& cache_capsules, const py::capsule& queries_capsule,
            const py::capsule& starts_capsule, const py::capsule& lengths_capsule,
            const py::capsule& tables_capsule, bool by_address, int max_queries, float scale,
            const std::optional<py::capsule>& gates_capsule, const py::capsule& out_capsule,
            const py::capsule& scratch_capsule, uintptr_t stream) {
  const Cache cache(cache_capsules);
  const int head_size = cache.head_size();
  const Tensor queries(queries_capsule, "queries", kFloat16, {kAny, kAny, head_size}, 16, kStrided);
  const int64_t tokens = queries.size(0), heads = queries.size(1);
  if (heads % cache.kv_heads()) queries.refuse("have a whole number of heads for each KV head");
  const Tensor out(out_capsule, "out", kFloat16, {tokens, heads, head_size}, 8);
  const OptionalTensor gates(gates_capsule, "gates", kFloat16, {tokens, heads, head_size}, 8);
  const Tensor lengths(lengths_capsule, "lengths", kInt32, {kAny}, 4);
  const int sequences = lengths.size(0);
  const Tensor starts(starts_capsule, "starts", kInt32, {sequences + 1}, 4);
  const Tensor tables(tables_capsule, "tables", kInt32, {sequences, kAny}, 4, kStrided);
  const PagedCache paged = by_address ? cache.by_address() : cache.paged();
  const int64_t max_length = tables.size(1) * paged.block_size;
  if (max_length > kMaxLength)
    tables.refuse("cover at most " + std::to_string(kMaxLength) + " tokens");
  if (max_queries < 1) throw py::value_error("max_queries must be positive");
  const Tensor scratch(scratch_capsule, "scratch", kFloat32, {kAny});
  const Device& device =
      cache.device_with({&queries, gates.get(), &out, &lengths, &starts, &tables, &scratch});

  const int group = heads / cache.kv_heads(), tile = tile_for(group), tiles = ceil_div(group, tile);
  // One long row fills the card. In dense attention nothing of the batch may enter here, or a row's
  // bits would vary. A selection is short, and a whole prompt's rows come this way.
  const int blocks = kDecodeBlocksPerSm * device.sm_count() / (by_address ? sequences : 1);
  const int max_splits = std::max(1, blocks / (cache.kv_heads() * tiles));
  const int64_t partials = int64_t{max_queries} * heads * max_splits;  // of a sequence
  const int64_t fitting =
      std::min<int64_t>(scratch.size(0), INT32_MAX) / (partials * (head_size + 2));
  const int per_launch = std::min<int64_t>(fitting, kMaxGridRows / max_queries);
  if (per_launch < 1) scratch.refuse("hold the partial sums of one sequence");

  const std::string kernel = "attention_decode_" + cache.type() + "_" + std::to_string(head_size) +
                             "x" + std::to_string(tile);
  float* const partial_values = static_cast<float*>(scratch.data());
  for (int first = 0; first < sequences; first += per_launch) {
    const int count = std::min(per_launch, sequences - first);
    const DecodeArgs args{paged,
                          queries.data(),
                          gates.data(),
                          out.data(),
                          static_cast<const int*>(starts.data()) + first,
                          static_cast<const int*>(lengths.data()) + first,
                          static_cast<const int*>(tables.data()) + first * tables.first_stride(),
                          partial_values,
                          partial_values + count * partials * head_size,
                          queries.first_stride(),
                          tables.first_stride(),
                          cache.value_offset(),
                          unsigned(ceil_div(int64_t{1} << 32, paged.block_size / kTeamTokens)),
                          count,
                          int(tokens),
                          int(max_length),
                          max_queries,
                          group,
                          tiles,
                          kDecodeThreads * kUnitValues / head_size * kTeamTokens,
                          max_splits,
                          scale};
    device.launch(kernel, {device.resident_blocks(kernel, kDecodeThreads)}, kDecodeThreads, stream,
                  args);
    device.launch("attention_merge_" + cache.type(),
                  {heads * head_size / kMergeColumns, count * max_queries}, kMergeThreads, stream,
                  args);
  }
}

const Binding binding([](py::module_& module) {
  py::module_ attention = module.def_submodule("attention");
  attention.def("write", &write_cache);
  attention.def("gather", &gather_cache);
  attention.def("decode", &decode);
});

}  // namespace
