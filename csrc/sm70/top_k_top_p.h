// Arguments of top-k and top-p, shared with their binding.
#pragma once

constexpr int kTopKTopPThreads = 1024;

struct TopKTopPArgs {
  float* logits;
  const int* top_k;    // for each row, or null
  const float* top_p;  // for each row, or null
  int vocabulary;
};
