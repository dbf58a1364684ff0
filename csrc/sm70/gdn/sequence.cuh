// Which tokens a sequence has in this step, and where its state comes from and goes to.
//
// A step with drafts leaves the state after each token in a slot of its own, and every input in the
// history. The next step picks up behind the last token that was accepted.
#pragma once

#include "common/units.cuh"
#include "sm70/gdn_core.h"

class GdnSequence {
 public:
  int first, count;  // no tokens: it only pads the batch
  int resumed;       // the token of the last step behind which this one starts
  bool is_fresh, has_drafts;

  __device__ __forceinline__ GdnSequence(const GdnArgs& args, int index) : cache_(args.cache) {
    const GdnBatch& batch = args.batch;
    first = max(__ldg(batch.starts + index), 0);
    count = max(min(__ldg(batch.starts + index + 1), batch.tokens) - first, 0);
    const int length = __ldg(batch.lengths + index);
    const int accepted = batch.accepted ? __ldg(batch.accepted + index) : 1;
    const int drafts = batch.drafts ? __ldg(batch.drafts + index) : -1;
    is_fresh = length <= count;
    resumed = min(max(accepted - 1, 0), cache_.max_drafts);
    has_drafts = drafts >= 0 && count <= 1 + cache_.max_drafts;
    slots_ = batch.tables + index * batch.table_stride;
    // Most tables have no room to move on, and then the slots need not wait for the length.
    if (const int last = batch.table_size - 1 - cache_.max_drafts; last > 0) {
      slots_ += min(max(length - 1, 0) / batch.slot_tokens, last);
    }
    own_slot_ = __ldg(slots_);
    if (own_slot_ < 0) count = 0;
  }

  __device__ __forceinline__ size_t slot(int token) const {
    return min(unsigned(token ? __ldg(slots_ + token) : own_slot_), unsigned(cache_.slots - 1));
  }

 private:
  const GdnCache& cache_;
  const int* slots_;
  int own_slot_;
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
