// Rows of the indexer's two caches. A wrong number must not reach memory outside them.
#pragma once

#include "common/units.cuh"
#include "sm70/indexer.h"

__device__ __forceinline__ unsigned sequence_of(const IndexedTokens& tokens, int token) {
  return min(unsigned(__ldg(tokens.sequences + token)), unsigned(tokens.sequence_count - 1));
}

template <int kUnits>
__device__ __forceinline__ uint4* row_in(const RowCache& cache, unsigned block, unsigned row) {
  return static_cast<uint4*>(cache.units) +
         min(block, unsigned(cache.blocks - 1)) * cache.block_stride + row * kUnits;
}

template <int kUnits>
__device__ __forceinline__ uint4* row_at(const RowCache& cache, unsigned slot) {
  return row_in<kUnits>(cache, slot / cache.block_rows, slot % cache.block_rows);
}
