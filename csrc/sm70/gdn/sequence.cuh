// Which tokens a sequence has in this step, and where its state comes from and goes to.
//
// A step with drafts leaves the state after its first token, and the drafts' inputs and gates. From
// those, replay.cuh brings the state up to the last accepted token before the next step.
#pragma once

#include "common/units.cuh"
#include "sm70/gdn_core.h"

class GdnSequence {
 public:
  int first, count;  // no tokens: it only pads the batch
  int resumed;       // the token of the last step behind which the history goes on
  bool is_fresh, has_drafts;
  size_t slot;

  __device__ __forceinline__ GdnSequence(const GdnArgs& args, int index) {
    const GdnCache& cache = args.cache;
    const GdnBatch& batch = args.batch;
    first = max(__ldg(batch.starts + index), 0);
    count = max(min(__ldg(batch.starts + index + 1), batch.tokens) - first, 0);
    const int length = __ldg(batch.lengths + index);
    const int accepted = batch.accepted ? __ldg(batch.accepted + index) : 1;
    const int drafts = batch.drafts ? __ldg(batch.drafts + index) : -1;
    is_fresh = length <= count;
    resumed = min(max(accepted - 1, 0), cache.max_drafts);
    has_drafts = drafts >= 0 && count <= 1 + cache.max_drafts;
    const int* entry = batch.tables + index * batch.table_stride;
    // Most tables have no room to move on, and then the slot need not wait for the length.
    if (const int last = batch.table_size - 1; last > 0) {
      entry += min(max(length - 1, 0) / batch.slot_tokens, last);
    }
    const int listed = __ldg(entry);
    if (listed < 0) count = 0;
    slot = min(unsigned(listed), unsigned(cache.slots - 1));
  }

  // The one behind which the state is stored.
  __device__ __forceinline__ int stored_token() const { return has_drafts ? 0 : count - 1; }

  __device__ __forceinline__ void keep_for_replay(const GdnArgs& args, int token, int head,
                                                  float2 gates) const {
    if (!has_drafts || token == 0 || token >= count) return;
    const size_t draft = slot * args.cache.max_drafts + token - 1;
    static_cast<float2*>(args.cache.gates)[draft * args.heads + head] = gates;
  }
};

template <class Value>
__device__ __forceinline__ Value load_at(const TokenRows& rows, size_t token, int column) {
  return __ldg(reinterpret_cast<const Value*>(static_cast<const Bits16*>(rows.values) +
                                              token * rows.stride + column));
}

// vLLM leaves the rows that pad a graph's batch to the operator.
template <class Value>
__device__ __forceinline__ void clear_padding(const GdnArgs& args, int first_column, int columns) {
  if (threadIdx.x >= columns) return;
  const int end = max(__ldg(args.batch.starts + args.batch.sequences), 0);
  const size_t width = args.heads * args.value_size;
#pragma unroll 1
  for (int token = end + blockIdx.y; token < args.batch.tokens; token += gridDim.y) {
    static_cast<Value*>(args.out)[token * width + first_column + threadIdx.x] = 0;
  }
}
