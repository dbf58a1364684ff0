#include "sm70/indexer.h"

#include <algorithm>

#include "bindings/support/cache.h"
#include "bindings/support/rope.h"

namespace indexer_binding {

constexpr int64_t kAny = Tensor::kAnySize;
constexpr auto kStrided = Tensor::Layout::kAnyFirstStride;

// Each token's sequence and place, and the sequences' starts.
using TokenCapsules = std::tuple<py::capsule, py::capsule, py::capsule>;
// The rows, each sequence's table, and each token's slot.
using RowCapsules = std::tuple<py::capsule, py::capsule, py::capsule>;

// What both entry points take.
class Call {
 public:
  TensorList kept;
  IndexedTokens tokens;
  const int* starts;

  Call(const TokenCapsules& capsules, const py::capsule& queries_capsule)
      : queries_(kept.add(
            Tensor(queries_capsule, "queries", kFloat16, {kAny, kIndexHeads, kIndexSize}))) {
    if (count() > 1 << 20) queries_.refuse("be of at most 2^20 tokens");
    const Tensor& bounds = kept.add(Tensor(std::get<2>(capsules), "starts", kInt32, {kAny}, 4));
    starts = static_cast<const int*>(bounds.data());
    tokens = {data<int>(Tensor(std::get<0>(capsules), "sequences", kInt32, {count()}, 4)),
              data<long long>(Tensor(std::get<1>(capsules), "places", kInt64, {count()}, 8)),
              int(bounds.size(0) - 1)};
  }

  int64_t count() const { return queries_.size(0); }
  void* queries() const { return queries_.data(); }

  template <class Value>
  Value* data(Tensor tensor) {
    return static_cast<Value*>(kept.add(std::move(tensor)).data());
  }

  const Tensor& tables(const py::capsule& capsule, const std::string& name) {
    return kept.add(Tensor(capsule, name, kInt32, {tokens.sequence_count, kAny}, 4, kStrided));
  }

  RowCache rows(const RowCapsules& capsules, const std::string& name, int units) {
    const Tensor& values = kept.add(Tensor(std::get<0>(capsules), name, kFloat16,
                                           {kAny, kAny, units * kUnitValues}, 16, kStrided));
    if (values.size(1) % kSpanTokens) values.refuse("have blocks of a multiple of 4 rows");
    const Tensor& table = tables(std::get<1>(capsules), name + " tables");
    return {values.data(),       values.first_stride() / kUnitValues,   int(values.size(0)),
            int(values.size(1)), static_cast<const int*>(table.data()), table.first_stride(),
            int(table.size(1))};
  }

  const long long* slots(const RowCapsules& capsules, const std::string& name) {
    return data<long long>(Tensor(std::get<2>(capsules), name + " slots", kInt64, {count()}, 8));
  }

 private:
  const Tensor& queries_;
};

void write_index(const py::capsule& projected, const HeadNormCapsules& norms,
                 const RotationCapsules& rotation, const TokenCapsules& tokens,
                 const RowCapsules& ring, const RowCapsules& keys, const py::capsule& queries,
                 uintptr_t stream) {
  Call call(tokens, queries);
  const IndexWriteArgs args{
      call.data<void>(
          Tensor(projected, "projected", kFloat16, {call.count(), (kIndexHeads + 1) * kIndexSize})),
      {call.data<void>(Tensor(std::get<0>(norms), "query weight", kFloat16, {kIndexSize})),
       call.data<void>(Tensor(std::get<1>(norms), "key weight", kFloat16, {kIndexSize}))},
      read_rope(rotation, call.count(), kIndexSize, call.kept),
      call.tokens,
      call.starts,
      call.rows(ring, "ring", kRingUnits),
      call.rows(keys, "keys", kIndexUnits),
      call.slots(ring, "ring"),
      call.slots(keys, "keys"),
      call.queries(),
      std::get<2>(norms)};
  Device::at(Tensor::common_device(call.kept.all()))
      .launch("indexer_write", {call.count()}, (kIndexHeads + 1) * kWarpSize, stream, args);
}

void select_spans(const py::capsule& queries, const TokenCapsules& tokens,
                  const RowCapsules& keys_capsules, const CacheCapsules& cache_capsules,
                  const py::capsule& page_tables_capsule, const py::capsule& starts,
                  const py::capsule& lengths, const py::capsule& addresses_capsule,
                  const py::capsule& scratch_capsule, uintptr_t stream) {
  Call call(tokens, queries);
  const int64_t count = call.count();
  const RowCache keys = call.rows(keys_capsules, "keys", kIndexUnits);
  const Cache cache(cache_capsules);
  const Tensor& pages = call.tables(page_tables_capsule, "page tables");
  const Tensor& addresses =
      call.kept.add(Tensor(addresses_capsule, "addresses", kInt32, {count, kAny}, 4));
  if (addresses.size(1) < 2) addresses.refuse("have room for a closed span and the open one");
  const Tensor& scratch = call.kept.add(Tensor(scratch_capsule, "scratch", kFloat32, {kAny}));
  const int page_spans = cache.block_size() / kSpanTokens;
  const int64_t max_spans = std::min({int64_t{keys.table_size} * keys.block_rows,
                                      pages.size(1) * page_spans, int64_t{kMaxLength}});
  const int64_t per_launch = scratch.size(0) / max_spans, unit = cache.by_address().block_stride;
  if (per_launch < 1) scratch.refuse("hold the scores of one token");

  IndexSelectArgs args{call.queries(),
                       call.tokens,
                       keys,
                       static_cast<float*>(scratch.data()),
                       0,
                       int(max_spans),
                       int(addresses.size(1) - 1),
                       static_cast<const int*>(pages.data()),
                       pages.first_stride(),
                       page_spans,
                       int(cache.paged().block_stride / unit),
                       int(kSpanTokens * cache.row_values() / unit),
                       call.data<int>(Tensor(starts, "batch starts", kInt32, {count + 1}, 4)),
                       call.data<int>(Tensor(lengths, "lengths", kInt32, {count}, 4)),
                       static_cast<int*>(addresses.data())};
  const Device& device = cache.device_with(call.kept.all());
  const int resident = device.resident_blocks("indexer_score", kScoreThreads);
  for (; args.first_token < count; args.first_token += per_launch) {
    const int64_t rows = std::min(per_launch, count - args.first_token);
    device.launch("indexer_score", {rows, ceil_div(resident, rows)}, kScoreThreads, stream, args);
    device.launch("indexer_select", {rows}, kSelectThreads, stream, args);
  }
}

const Binding binding([](py::module_& module) {
  py::module_ indexer = module.def_submodule("indexer");
  indexer.def("write", &write_index);
  indexer.def("select", &select_spans);
});

}  // namespace indexer_binding
