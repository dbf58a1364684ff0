// Arguments and launch shapes of the paged attention kernels, shared with their binding.
#pragma once

#include "common/tensor_core.h"
#include "common/units.h"
#include "common/warp.h"

constexpr int kDecodeThreads = 128;
constexpr int kDecodeBlocksPerSm = 2;
constexpr int kTeamTokens = 4;  // that a team, the lanes which span one head, takes in a step
constexpr int kMergeThreads = 256;
constexpr int kMergeColumns = 32;  // of one head, per block
constexpr int kCopyThreads = 256;
constexpr int kSoftmaxMaxThreads = 256, kSoftmaxPieces = 8;  // of four scores, for each thread
constexpr int kSoftmaxMaxKeys = kSoftmaxMaxThreads * kSoftmaxPieces * 4;

// The tensor-core kernel. A block has as many threads as a head has values.
constexpr int kRowTiles = 6, kBlockRows = kRowTiles * kTileTokens;
constexpr int kWarpKeys = 16;
constexpr int kMaxWaves = 4;

template <int kHeadSize>
constexpr int kStepKeys = kHeadSize / kWarpSize * kWarpKeys;

// Of shared memory.
template <int kHeadSize>
constexpr int kStepBytes =
    kBlockRows * (2 * kHeadSize + 4) + kStepKeys<kHeadSize> * 4 * (kBlockRows + 2);

// [block][K or V][token in block][KV head][head_size], in FP16 or E4M3.
struct PagedCache {
  void* values;
  long long block_stride;
  const float* scales[2];  // of K and V, for E4M3
  int scale_stride;        // 0: one for all heads
  int blocks, block_size, kv_heads, head_size;
};

struct DecodeArgs {
  PagedCache cache;
  const void* queries;
  const void* gates;  // shaped like out, which is multiplied by their sigmoid; or null
  void* out;
  // Of each sequence's queries, and the end of the last. Null for a single sequence: it has
  // `max_length` tokens, and its queries are those of the `tokens` from `first_place` on.
  const int* starts;
  const int* lengths;
  const int* tables;
  float* partial_values;  // [row][head][split][head_size], a row being sequence x max_queries
  float* partial_stats;   // [row][head][split][2]: the base of the exponents, and the weights' sum
  int* split_counts;      // of each sequence, for the merge
  long long query_stride, table_stride;
  unsigned value_offset;      // in bytes, from a token's keys
  unsigned block_reciprocal;  // 2^32 / (block_size / kTeamTokens), rounded up; 0 for a ratio of 1
  unsigned group_reciprocal;  // the same of `group`
  int sequences, tokens, max_length, first_place;
  int behind, ahead;  // how many keys before and after its own a query may see
  int max_queries;    // a sequence with more is left to prefill
  int group;          // query heads per KV head
  int tiles;          // parts of a group, each of which a block of the one-query kernel holds
  int max_splits;
  float scale;
  bool is_invariant;  // the splits follow from a context's length alone
};

struct SoftmaxArgs {
  PagedCache cache;  // for its scales
  float* scores;     // [KV head][row from first_row on][piece][4]
  float* sums;       // [KV head][row][head_size], of the windows before
  float* stats;      // [KV head][row][2]: the largest score, and what the sums are divided by
  int rows, first_row, pieces, group;
  int first_seen;  // how many of these keys first_row's query sees
  float scale;
  bool is_first;
};

struct CacheWriteArgs {
  PagedCache cache;
  const void* sources[2];
  long long source_strides[2];
  const long long* slots;
  int tokens;
};

struct CacheGatherArgs {
  PagedCache cache;
  const int* table;
  void* out;  // [K or V][token][KV head][head_size]
  int first, tokens, length;
};
