// The indexer of sparse attention. docs/design/flash-next.md has the design.
#include "sm70/indexer/select.cuh"
#include "sm70/indexer/write.cuh"

extern "C" __global__ void indexer_write(const __grid_constant__ IndexWriteArgs args) {
  write_index(args);
}
extern "C" __global__ __launch_bounds__(kScoreThreads) void indexer_score(
    const __grid_constant__ IndexSelectArgs args) {
  score(args);
}
extern "C" __global__ __launch_bounds__(kSelectThreads) void indexer_select(
    const __grid_constant__ IndexSelectArgs args) {
  select(args);
}
