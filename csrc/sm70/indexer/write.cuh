// A block takes a token: a warp for each query head, and one for the key.
//
// A span's key is the mean of its raw keys, normed, and turned as its first token. A ring keeps the
// last raw keys for a span that a later step closes.
#pragma once

#include "sm70/indexer/rows.cuh"
#include "sm70/rotary/head.cuh"

// Lane kIndexUnits gets the positions.
__device__ __forceinline__ uint4 ring_unit(const IndexWriteArgs& args, int token, int lane) {
  if (lane < kIndexUnits) {
    return load_unit(args.projected,
                     (token * (kIndexHeads + 1) + kIndexHeads) * kIndexUnits + lane);
  }
  return {position_of(args.rope, token, 0), position_of(args.rope, token, 1),
          position_of(args.rope, token, 2), 0};
}

__device__ __forceinline__ void close_span(const IndexWriteArgs& args, unsigned sequence, int first,
                                           unsigned place, unsigned slot, int lane) {
  const RowCache& ring = args.ring;
  const unsigned block = __ldg(ring.tables + sequence * ring.table_stride);
  uint4 raw[kSpanTokens];
#pragma unroll
  for (int back = 0; back < kSpanTokens; ++back) {
    const int token = int(blockIdx.x) - back;
    const uint4* kept = row_in<kRingUnits>(ring, block, (place - back) % ring.block_rows);
    uint4& unit = raw[kSpanTokens - 1 - back];
    unit = ring_unit(args, max(token, first), lane);
    if (token < first) unit = kept[min(lane, kIndexUnits)];
  }
  const uint4 mean = make_unit<Fp16>([&](int i) {
    float sum = 0.0f;
#pragma unroll
    for (int token = 0; token < kSpanTokens; ++token) sum += value_of<Fp16>(raw[token], i);
    return lane < kIndexUnits ? sum * (1.0f / kSpanTokens) : 0.0f;
  });
  const uint4 positions = {__shfl_sync(kAllLanes, raw[0].x, kIndexUnits),
                           __shfl_sync(kAllLanes, raw[0].y, kIndexUnits),
                           __shfl_sync(kAllLanes, raw[0].z, kIndexUnits), 0};
  const Rotation rotation(args.rope, lane, [&](int axis) { return word_of(positions, axis); });
  const uint4 key =
      rotation.apply(HeadNorm(args.norm_weights[1], lane, kIndexSize, args.eps).apply(mean));
  if (lane < kIndexUnits) row_at<kIndexUnits>(args.keys, slot)[lane] = key;
}

__device__ __forceinline__ void write_key(const IndexWriteArgs& args, int lane) {
  const int token = blockIdx.x, place = __ldg(args.tokens.places + token);
  if (place < 0) return;
  const unsigned sequence = sequence_of(args.tokens, token);
  const int first = max(__ldg(args.starts + sequence), 0);
  const int end = min(__ldg(args.starts + sequence + 1), int(gridDim.x));
  const long long slot = __ldg(args.key_slots + token);
  if (place % kSpanTokens == kSpanTokens - 1 && slot >= 0) {
    close_span(args, sequence, first, place, slot, lane);
  }

  // Only the first span that this step closes reads the ring, so that warp is the one to write it.
  const int first_closing = first + kSpanTokens - 1 - (place - (token - first)) % kSpanTokens;
  if (token != min(first_closing, end - 1)) return;
  __syncwarp();
#pragma unroll 1
  for (int kept = max(first, end - args.ring.block_rows); kept < end; ++kept) {
    const long long ring_slot = __ldg(args.ring_slots + kept);
    if (ring_slot >= 0 && lane < kRingUnits) {
      row_at<kRingUnits>(args.ring, ring_slot)[lane] = ring_unit(args, kept, lane);
    }
  }
}

__device__ __forceinline__ void write_index(const IndexWriteArgs& args) {
  const int token = blockIdx.x, head = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  if (head == kIndexHeads) return write_key(args, lane);
  const bool live = lane < kIndexUnits;
  const int unit = (token * (kIndexHeads + 1) + head) * kIndexUnits + lane;
  const uint4 x = live ? load_unit(args.projected, unit) : uint4{};
  const Rotation rotation(args.rope, lane,
                          [&](int axis) { return position_of(args.rope, token, axis); });
  const uint4 query =
      rotation.apply(HeadNorm(args.norm_weights[0], lane, kIndexSize, args.eps).apply(x));
  if (live) static_cast<uint4*>(args.queries)[unit - token * kIndexUnits] = query;
}
