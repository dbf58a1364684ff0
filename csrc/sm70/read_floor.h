// Arguments of the benchmarks' read floor, shared with its binding.
#pragma once

constexpr int kReadFloorThreads = 256;
constexpr int kReadFloorLoads = 4;  // of 16 bytes, per thread

struct ReadFloorArgs {
  const void* bytes;
  unsigned* checksum;
  long long units;  // of 16 bytes
};
