// Arguments of the GDN prefill kernel, shared with its binding.
#pragma once

constexpr int kGdnKeySize = 128;
constexpr int kGdnRowLanes = 8;    // that hold one row of a head's state
constexpr int kGdnBlockRows = 16;  // of the state, and also the tokens that a block stages at once

struct GdnPrefillArgs {
  const void* queries;  // [token][key head][kGdnKeySize]
  const void* keys;
  const void* values;       // [token][head][value_size]
  const float* log_decays;  // [token][head]
  const void* rates;
  const int* starts;  // of each sequence, and the end of the last
  float* states;      // [sequence][head][value_size][kGdnKeySize], advanced in place
  void* out;
  int tokens, key_heads, heads, value_size;
};
