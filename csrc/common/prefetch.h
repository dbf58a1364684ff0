// Weights that the next kernel will read. Asked for now, they stream from DRAM into L2 during the
// gap between the two launches, when DRAM would otherwise be idle.
#pragma once

constexpr int kPrefetchRuns = 4;

struct Prefetch {
  const char* starts[kPrefetchRuns];
  int bytes[kPrefetchRuns];
};
