// Arguments and launch shapes of the paged attention kernels, shared with their binding.
#pragma once

#include "common/units.h"
#include "common/warp.h"

constexpr int kDecodeThreads = 128;
constexpr int kDecodeBlocksPerSm = 2;
constexpr int kTeamTokens = 4;  // that a team, the lanes which span one head, takes in a step
constexpr int kMergeThreads = 256;
constexpr int kMergeColumns = 32;  // of one head, per block
constexpr int kCopyThreads = 256;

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
  const int* starts;  // of each sequence's queries, and the end of the last
  const int* lengths;
  const int* tables;
  float* partial_values;  // [row][head][split][head_size], a row being sequence x max_queries
  float* partial_stats;   // [row][head][split][2]: the base of the exponents, and the weights' sum
  long long query_stride, table_stride;
  unsigned value_offset;      // in bytes, from a token's keys
  unsigned block_reciprocal;  // 2^32 / (block_size / kTeamTokens), rounded up; 0 for a ratio of 1
  int sequences, tokens, max_length;
  int max_queries;  // a sequence with more is left to prefill
  int group;        // query heads per KV head
  int tiles;        // parts of a group, each of which a block holds in registers
  int step_tokens, max_splits;
  float scale;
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
  int first, tokens;
};
