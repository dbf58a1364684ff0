// Arguments of the kernels between attention's projection and attention itself.
#pragma once

#include "sm70/attention.h"

constexpr int kRotaryWarps = 4;  // each takes one head of one token

struct Rope {
  const long long* positions;  // [axis][token]
  long long axis_stride;       // 0: one position for all three axes
  const unsigned char* axes;   // of each frequency
  const void* table;           // [position][cosines, then sines]
  int frequencies, table_rows;
};

struct RotaryArgs {
  // [token][each query head and its gate, then the key heads, then the value heads][head size]
  const void* projected;
  long long token_units;        // from one token of that to the next
  const void* norm_weights[2];  // of queries and keys
  Rope rope;
  void* queries;  // all three are [token][head][head size]
  void* gates;    // null: the projection has none
  void* keys;
  PagedCache cache;  // for the kernels that write to it, in place of `keys`
  const long long* slots;
  int slot_count, heads, kv_heads, head_size;
  float eps;
};
