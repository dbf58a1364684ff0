// Attention that reads the cache's pages itself: a kernel for the splits, and their merge.
#include <algorithm>

#include "bindings/support/cache.h"
#include "sm70/attention.h"

namespace attention_decode_binding {

constexpr int64_t kAny = Tensor::kAnySize;
constexpr auto kStrided = Tensor::Layout::kAnyFirstStride;
constexpr int kMaxGridRows = 65535;

// The scale of the scores, the window or 0, whether it is causal, and whether batch-invariant.
using Rule = std::tuple<float, int, bool, bool>;

unsigned reciprocal(int divisor) { return ceil_div(int64_t{1} << 32, divisor); }

// The tile that wastes the fewest heads, counting a tile's loads and conversions as one more.
int tile_for(int group) {
  const auto cost = [&](int tile) { return ceil_div(group, tile) * (tile + 1); };
  return std::min({6, 4, 2}, [&](int a, int b) { return cost(a) < cost(b); });
}

class Call {
 public:
  Call(const CacheCapsules& cache, const py::capsule& queries, const Rule& rule,
       const std::optional<py::capsule>& gates, const py::capsule& out, const py::capsule& scratch)
      : cache_(cache),
        queries_(queries, "queries", kFloat16, {kAny, kAny, cache_.head_size()}, 16, kStrided),
        out_(out, "out", kFloat16, {queries_.size(0), heads(), cache_.head_size()}, 8),
        gates_(gates, "gates", kFloat16, {queries_.size(0), heads(), cache_.head_size()}, 8),
        scratch_(scratch, "scratch", kFloat32, {kAny}) {
    if (heads() % cache_.kv_heads()) {
      queries_.refuse("have a whole number of heads for each KV head");
    }
    const auto [scale, window, is_causal, is_invariant] = rule;
    if (!(scale > 0) || window < 0) throw py::value_error("scale and window must be positive");
    args_.cache = cache_.paged();
    args_.queries = queries_.data();
    args_.gates = gates_.data();
    args_.out = out_.data();
    args_.query_stride = queries_.first_stride();
    args_.value_offset = cache_.value_offset();
    args_.tokens = queries_.size(0);
    args_.behind = window ? std::min(window - 1, kMaxLength) : kMaxLength;
    args_.ahead = is_causal ? 0 : args_.behind;
    args_.group = heads() / cache_.kv_heads();
    args_.group_reciprocal = reciprocal(args_.group);
    args_.scale = scale;
    args_.is_invariant = is_invariant;
  }

  // With `by_address`, the tables are the indexer's.
  void batch(const py::capsule& starts_capsule, const py::capsule& lengths_capsule,
             const py::capsule& tables_capsule, bool by_address, int max_queries,
             uintptr_t stream) {
    const Tensor lengths(lengths_capsule, "lengths", kInt32, {kAny}, 4);
    const int sequences = lengths.size(0);
    const Tensor starts(starts_capsule, "starts", kInt32, {sequences + 1}, 4);
    const Tensor tables(tables_capsule, "tables", kInt32, {sequences, kAny}, 4, kStrided);
    if (by_address) args_.cache = cache_.by_address();
    const int64_t max_length = tables.size(1) * args_.cache.block_size;
    if (max_length > kMaxLength) {
      tables.refuse("cover at most " + std::to_string(kMaxLength) + " tokens");
    }
    if (max_queries < 1) throw py::value_error("max_queries must be positive");
    const bool is_one_query = max_queries == 1 && args_.behind == kMaxLength && !args_.is_invariant;
    if (by_address && !is_one_query) throw py::value_error("a selection must be of one query");
    find_device({&lengths, &starts, &tables});
    args_.table_stride = tables.first_stride();
    args_.max_length = max_length;
    args_.max_queries = max_queries;
    if (is_one_query) {
      // A selection is short, and a whole prompt's rows come this way.
      choose_one_query(by_address ? sequences : 1);
    } else {
      choose_tensor_cores(int64_t{sequences} * max_queries);
    }

    const int per_launch = fitting_queries() / max_queries;
    if (per_launch < 1) scratch_.refuse("hold the partial sums of one sequence");
    for (int first = 0; first < sequences; first += per_launch) {
      args_.starts = static_cast<const int*>(starts.data()) + first;
      args_.lengths = static_cast<const int*>(lengths.data()) + first;
      args_.tables = static_cast<const int*>(tables.data()) + first * tables.first_stride();
      args_.sequences = std::min(per_launch, sequences - first);
      launch(stream);
    }
  }

  // All the queries are the last of one context.
  void sequence(const py::capsule& table_capsule, int length, uintptr_t stream) {
    const Tensor table(table_capsule, "table", kInt32, {kAny}, 4);
    const int tokens = args_.tokens;
    if (length < tokens ||
        length > std::min<int64_t>(table.size(0) * cache_.block_size(), kMaxLength)) {
      table.refuse("cover the context, and that the queries");
    }
    find_device({&table});
    args_.tables = static_cast<const int*>(table.data());
    args_.sequences = 1;
    args_.max_length = length;
    args_.max_queries = tokens;
    choose_tensor_cores(tokens);

    const int per_launch = fitting_queries();
    if (per_launch < 1) scratch_.refuse("hold the partial sums of one query");
    for (int first = 0; first < tokens; first += per_launch) {
      const auto from_first = [&](void* rows, int64_t stride) {
        return rows ? static_cast<uint16_t*>(rows) + first * stride : nullptr;
      };
      args_.queries = from_first(queries_.data(), args_.query_stride);
      args_.gates = from_first(gates_.data(), out_.first_stride());
      args_.out = from_first(out_.data(), out_.first_stride());
      args_.tokens = args_.max_queries = std::min(per_launch, tokens - first);
      args_.first_place = length - tokens + first;
      launch(stream);
    }
  }

 private:
  int64_t heads() const { return queries_.size(1); }

  void find_device(std::vector<const Tensor*> tensors) {
    tensors.insert(tensors.end(), {&queries_, gates_.get(), &out_, &scratch_});
    device_ = &cache_.device_with(tensors);
  }

  // One long context fills its share of the card.
  void choose_one_query(int shares) {
    const int tile = tile_for(args_.group), blocks = kDecodeBlocksPerSm * device_->sm_count();
    kernel_ = "attention_decode_" + cache_.type() + "_" + std::to_string(cache_.head_size()) + "x" +
              std::to_string(tile);
    block_ = kDecodeThreads;
    args_.tiles = ceil_div(args_.group, tile);
    args_.max_splits = std::max(1, blocks / shares / (cache_.kv_heads() * args_.tiles));
  }

  void choose_tensor_cores(int64_t queries) {
    const int size = cache_.head_size();
    const auto by_size = [&](int of_64, int of_128, int of_256) {
      return size == 64 ? of_64 : size == 128 ? of_128 : of_256;
    };
    kernel_ = "attention_queries_" + cache_.type() + "_" + std::to_string(size);
    block_ = {size, 1, 1, size_t(by_size(kStepBytes<64>, kStepBytes<128>, kStepBytes<256>))};
    const int step = by_size(kStepKeys<64>, kStepKeys<128>, kStepKeys<256>);
    const int64_t blocks = device_->resident_blocks(kernel_, block_) / cache_.kv_heads();
    // In the invariant mode nothing of the batch enters, beyond a length that no context passes.
    constexpr int kGroupThatFits = 16;
    int64_t splits = std::min({blocks / ceil_div(args_.group, kGroupThatFits),
                               ceil_div(args_.behind, step) + 1, ceil_div(args_.max_length, step)});
    if (!args_.is_invariant) {
      const int64_t tiles = ceil_div(int64_t{args_.max_queries} * args_.group, kBlockRows);
      splits = std::min({splits, kMaxWaves * blocks / tiles,
                         scratch_values() / (queries * (split_values() + 1))});
    }
    args_.max_splits = std::max<int64_t>(splits, 1);
  }

  int64_t scratch_values() const { return std::min<int64_t>(scratch_.size(0), INT32_MAX); }
  int64_t split_values() const { return heads() * (cache_.head_size() + 2); }  // of a query
  int fitting_queries() const {
    return std::min<int64_t>(scratch_values() / (args_.max_splits * split_values() + 1),
                             kMaxGridRows);
  }

  void launch(uintptr_t stream) {
    const int queries = args_.sequences * args_.max_queries;
    const int64_t partials = queries * heads() * args_.max_splits;
    args_.block_reciprocal = reciprocal(args_.cache.block_size / kTeamTokens);
    args_.partial_values = static_cast<float*>(scratch_.data());
    args_.partial_stats = args_.partial_values + partials * cache_.head_size();
    args_.split_counts = reinterpret_cast<int*>(args_.partial_stats + 2 * partials);
    device_->launch(kernel_, {device_->resident_blocks(kernel_, block_)}, block_, stream, args_);
    device_->launch("attention_merge_" + cache_.type(),
                    {heads() * cache_.head_size() / kMergeColumns, queries}, kMergeThreads, stream,
                    args_);
  }

  const Cache cache_;
  const Tensor queries_, out_;
  const OptionalTensor gates_;
  const Tensor scratch_;
  const Device* device_;
  std::string kernel_;
  Block block_{0};
  DecodeArgs args_{};
};

// An entry point that takes the constructor's arguments, and then the method's.
template <class... Others>
auto entry_point(void (Call::*method)(Others...)) {
  return [=](const CacheCapsules& cache, const py::capsule& queries, const Rule& rule,
             const std::optional<py::capsule>& gates, const py::capsule& out,
             const py::capsule& scratch, Others... others) {
    (Call(cache, queries, rule, gates, out, scratch).*method)(others...);
  };
}

const Binding binding([](py::module_& module) {
  py::module_ attention = module.def_submodule("attention");
  attention.def("decode", entry_point(&Call::batch));
  attention.def("sequence", entry_point(&Call::sequence));
});

}  // namespace attention_decode_binding
