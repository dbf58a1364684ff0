// Arguments and launch shapes of the sparse-attention indexer, shared with its binding.
//
// A span is four consecutive tokens, which attention takes or leaves together.
#pragma once

#include "sm70/rotary.h"

constexpr int kSpanTokens = kTeamTokens;
constexpr int kIndexHeads = 4, kIndexSize = 128;
constexpr int kIndexUnits = kIndexSize / kUnitValues;
constexpr int kRingUnits = kIndexUnits + 1;  // a raw key, and its three positions
constexpr int kScoreThreads = 128, kSelectThreads = 512;

// [block][row][unit].
struct RowCache {
  void* units;
  long long block_stride;  // in units
  int blocks, block_rows;
  const int* tables;  // of each sequence
  long long table_stride;
  int table_size;
};

struct IndexedTokens {
  const int* sequences;     // each token's
  const long long* places;  // in its sequence; negative if it only pads the batch
  int sequence_count;
};

struct IndexWriteArgs {
  const void* projected;  // [token][the query heads, then the key][kIndexSize]
  const void* norm_weights[2];
  Rope rope;
  IndexedTokens tokens;
  const int* starts;  // of each sequence's tokens, and the end of the last
  RowCache ring, keys;
  const long long *ring_slots, *key_slots;  // negative: not written
  void* queries;
  float eps;
};

struct IndexSelectArgs {
  const void* queries;
  IndexedTokens tokens;
  RowCache keys;
  float* scores;  // [token of this launch][span]
  int first_token, max_spans, budget;

  // Attention's cache, with its sizes in the unit of its addresses.
  const int* page_tables;
  long long page_table_stride;
  int page_spans, page_size, span_size;

  int *starts, *lengths;  // of attention's batch, in which every token is a sequence
  int* addresses;         // [token][budget + 1]
};
