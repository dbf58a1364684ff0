// The two types of KV cache, a unit of eight values at a time, and the copies into and out of it.
#pragma once

#include "common/ptx.cuh"
#include "common/units.cuh"
#include "sm70/attention.h"

struct Fp16Cache {
  static constexpr float kUndo = 1.0f;
  using Value = Bits16;
  using Unit = uint4;
  using HalfUnit = uint2;

  __device__ __forceinline__ static float value(const Unit& unit, int i) {
    return value_of<Fp16>(unit, i);
  }
  // Values 2i and 2i + 1, as FP16.
  __device__ __forceinline__ static unsigned pair(const unsigned* words, int i) { return words[i]; }
  __device__ __forceinline__ static float scale(const PagedCache&, int, int) { return 1.0f; }
  // What turns value() and pair() into the numbers that were stored.
  __device__ __forceinline__ static float factor(const PagedCache&, int, int) { return 1.0f; }
  __device__ __forceinline__ static Unit encode(const uint4& halves, const PagedCache&, int, int) {
    return halves;
  }
};

// To nearest even, and at most 448.
__device__ __forceinline__ unsigned to_e4m3(float value) {
  constexpr unsigned kDroppedBits = 20, kRebias = (127 - 7) << 3;
  const float magnitude = fminf(fabsf(value), 448.0f);
  const unsigned bits = __float_as_uint(magnitude);
  const unsigned under_half = (1 << (kDroppedBits - 1)) - 1;
  const unsigned normal =
      ((bits + under_half + (bits >> kDroppedBits & 1)) >> kDroppedBits) - kRebias;
  const unsigned code = magnitude < 0x1p-6f ? __float2uint_rn(magnitude * 0x1p9f) : normal;
  return (isnan(value) ? 0x7f : code) | (__float_as_uint(value) >> 24 & 0x80);
}

struct E4m3Cache {
  static constexpr float kUndo = 0x1p8f;
  using Value = unsigned char;
  using Unit = uint2;
  using HalfUnit = unsigned;

  // Times 2^-8. Bytes 1 and 3 of a word become one FP16 pair, and bytes 0 and 2 another.
  __device__ __forceinline__ static float value(const Unit& unit, int i) {
    const unsigned word = i < 4 ? unit.x : unit.y, high = i % 2 ? word : word << 8;
    const float2 pair = to_floats((high & 0x80008000u) | (high >> 1 & 0x3f803f80u));
    return i & 2 ? pair.y : pair.x;
  }
  // Times 2^-8 too.
  __device__ __forceinline__ static unsigned pair(const unsigned* words, int i) {
    return sign_extended_bytes(words[i / 2], i % 2) << 7 & 0xbf80bf80u;
  }
  __device__ __forceinline__ static float scale(const PagedCache& cache, int k_or_v, int head) {
    return __ldg((k_or_v ? cache.scales[1] : cache.scales[0]) + head * cache.scale_stride);
  }
  __device__ __forceinline__ static float factor(const PagedCache& cache, int k_or_v, int head) {
    return kUndo * scale(cache, k_or_v, head);
  }
  __device__ __forceinline__ static Unit encode(const uint4& halves, const PagedCache& cache,
                                                int k_or_v, int head) {
    const float divisor = scale(cache, k_or_v, head);
    Unit unit = {0, 0};
#pragma unroll
    for (int i = 0; i < kUnitValues; ++i) {
      (i < 4 ? unit.x : unit.y) |= to_e4m3(value_of<Fp16>(halves, i) / divisor) << i % 4 * 8;
    }
    return unit;
  }
};

// A wrong block number must not reach memory outside the cache.
__device__ __forceinline__ unsigned valid_block(const PagedCache& cache, int block) {
  return min(unsigned(block), unsigned(cache.blocks - 1));
}

// One thread's unit in a copy of [token][KV head][head_size]. blockIdx.y chooses K or V.
struct CopiedUnit {
  int k_or_v, token, column, head;

  __device__ __forceinline__ explicit CopiedUnit(const PagedCache& cache) : k_or_v(blockIdx.y) {
    const unsigned unit = blockIdx.x * kCopyThreads + threadIdx.x;
    const unsigned units = cache.kv_heads * cache.head_size / kUnitValues;
    token = unit / units;
    column = unit % units * kUnitValues;
    head = column / cache.head_size;
  }

  __device__ __forceinline__ CopiedUnit(int k_or_v, int column, int head)
      : k_or_v(k_or_v), token(0), column(column), head(head) {}

  template <class Cache>
  __device__ __forceinline__ auto* in(const PagedCache& cache, unsigned block, int offset) const {
    const int row = k_or_v * cache.block_size + offset;
    return reinterpret_cast<typename Cache::Unit*>(
        static_cast<typename Cache::Value*>(cache.values) + block * cache.block_stride +
        (row * cache.kv_heads * cache.head_size + column));
  }

  template <class Cache>
  __device__ __forceinline__ void write(const PagedCache& cache, long long slot,
                                        const uint4& halves) const {
    if (slot < 0 || slot >= 1ll * cache.blocks * cache.block_size) return;  // pads a graph's batch
    *in<Cache>(cache, unsigned(slot) / cache.block_size, unsigned(slot) % cache.block_size) =
        Cache::encode(halves, cache, k_or_v, head);
  }
};

template <class Cache>
__device__ __forceinline__ void write_cache(const CacheWriteArgs& args) {
  const PagedCache& cache = args.cache;
  const CopiedUnit unit(cache);
  if (unit.token >= args.tokens) return;
  const Bits16* source =
      static_cast<const Bits16*>(unit.k_or_v ? args.sources[1] : args.sources[0]);
  const long long stride = unit.k_or_v ? args.source_strides[1] : args.source_strides[0];
  const uint4 halves = load_unit(source + unit.token * stride + unit.column, 0);
  unit.write<Cache>(cache, __ldg(args.slots + unit.token), halves);
}

// Without the scales, so that nothing rounds. Past the context's end it repeats the last token.
template <class Cache>
__device__ __forceinline__ void gather_cache(const CacheGatherArgs& args) {
  const PagedCache& cache = args.cache;
  const CopiedUnit unit(cache);
  if (unit.token >= args.tokens) return;
  const unsigned position = min(args.first + unit.token, args.length - 1);
  const unsigned block = valid_block(cache, __ldg(args.table + position / cache.block_size));
  const auto stored = load_streaming(unit.in<Cache>(cache, block, position % cache.block_size));
  const size_t row = size_t(unit.k_or_v) * args.tokens + unit.token;
  static_cast<uint4*>(
      args.out)[(row * cache.kv_heads * cache.head_size + unit.column) / kUnitValues] =
      make_unit<Fp16>([&](int i) { return Cache::value(stored, i) * Cache::kUndo; });
}
