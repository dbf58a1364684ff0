// Arguments of the search for each row's largest value, shared with its binding.
#pragma once

constexpr int kMaximaThreads = 256;

struct RowMaximaArgs {
  const void* rows;
  float* maxima;     // [row][part], in pinned host memory
  long long stride;  // between rows, in units
  int units;
};
