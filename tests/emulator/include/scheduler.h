// What a CUDA thread asks of the emulator.
#pragma once

#include <stddef.h>

#pragma GCC visibility push(default)
namespace emulator {

constexpr int kLanes = 32;

struct Dim3 {
  unsigned x, y, z;
};

struct Place {
  Dim3 thread, block, block_size, grid_size;
};

// Of the thread that is running.
extern Place* place;

// As a default argument, it is the caller's line.
struct Site {
  Site(const char* file = __builtin_FILE(), int line = __builtin_LINE()) : file(file), line(line) {}
  const char* file;
  int line;
};

// An instruction of a whole warp. It gets each lane's operands, or null for a lane that is absent.
using Collective = void(void* const (&lanes)[kLanes]);

// Waits for the lanes of `mask` that have not exited, and has `collective` run once for them all.
void sync_warp(Collective* collective, unsigned mask, void* operands, Site site);
// Returns how many of the block's threads gave a true predicate.
int sync_block(bool predicate, Site site);

// Lets other blocks and ranks run, which this thread may be waiting for.
void pause();
// The same, once the thread has polled so often that it must be in a loop.
void poll();

// The block's own variable of that name. With no name, its dynamic shared memory.
void* shared_memory(const char* name, size_t bytes);
// Fails unless these bytes are aligned to their size, and within one tensor or allocation.
void check_global(const void* address, size_t bytes, Site site);

struct Shuffle {
  unsigned long long value, result;
  int source;
};

struct Vote {
  bool predicate;
  unsigned ballot;
};

// One lane's fragments. `c` becomes d.
struct Mma {
  const unsigned *a, *b;
  float* c;
};

Collective shuffle, vote, mma_row_col, mma_row_row;

}  // namespace emulator
#pragma GCC visibility pop
