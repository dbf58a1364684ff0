// The Q/K norm, RoPE and the write to the cache. A warp takes a head, and a lane eight values.
//
// Each step rounds to FP16, so the fused kernel has the bits of the separate ones.
#include "sm70/attention/cache.cuh"
#include "sm70/rotary.h"
#include "sm70/rotary/head.cuh"

struct HeadLane {
  const RotaryArgs& args;
  size_t token = blockIdx.x;
  int index = blockIdx.y * kRotaryWarps + threadIdx.x / kWarpSize;  // queries first, then keys
  int lane = threadIdx.x % kWarpSize, units = args.head_size / kUnitValues;
  bool is_query = index < args.heads, live = lane < units;
  int head = is_query ? index : index - args.heads;
  int query_step = args.gates ? 2 : 1, first_key = query_step * args.heads;  // in rows

  __device__ __forceinline__ bool exists() const { return index < args.heads + args.kv_heads; }

  __device__ __forceinline__ const uint4* projected(int row) const {
    return static_cast<const uint4*>(args.projected) + token * args.token_units +
           (row * units + lane);
  }

  // This head's unit, or with `companion` that of its gate or its value head.
  __device__ __forceinline__ uint4 load(bool companion) const {
    const int row =
        is_query ? query_step * head + companion : first_key + head + companion * args.kv_heads;
    return live ? __ldg(projected(row)) : uint4{};
  }

  // An E4M3 cache would turn a key or value that overflowed FP16 into a finite one. So a query
  // takes on their NaN, through its norm. Otherwise this is zero.
  __device__ __forceinline__ float overflow() const {
    if (!is_query || !live) return 0.0f;
    const int kv_head = head * args.kv_heads / args.heads;
    const uint4* key = projected(first_key + kv_head);
    return 0.0f * add_dot<Fp16>(0.0f, __ldg(key), __ldg(key + args.kv_heads * units));
  }

  __device__ __forceinline__ uint4& in(void* heads) const {
    const size_t row = token * (is_query ? args.heads : args.kv_heads) + head;
    return static_cast<uint4*>(heads)[row * units + lane];
  }

  __device__ __forceinline__ uint4& result() const {
    return in(is_query ? args.queries : args.keys);
  }
};

__device__ __forceinline__ HeadNorm norm_of(const HeadLane& at) {
  const RotaryArgs& args = at.args;
  return {at.is_query ? args.norm_weights[0] : args.norm_weights[1], at.lane, args.head_size,
          args.eps};
}

__device__ __forceinline__ Rotation rotation_of(const HeadLane& at) {
  return {at.args.rope, at.lane,
          [&](int axis) { return position_of(at.args.rope, at.token, axis); }};
}

// From the projection to queries, gates and keys.
extern "C" __global__ void rotary_norm(const __grid_constant__ RotaryArgs args) {
  const HeadLane at{args};
  if (!at.exists()) return;
  const uint4 companion = at.load(true), normed = norm_of(at).apply(at.load(false), at.overflow());
  if (!at.live) return;
  at.result() = normed;
  if (at.is_query) at.in(args.gates) = companion;
}

// Queries and keys, in place.
extern "C" __global__ void rotary_turn(const __grid_constant__ RotaryArgs args) {
  const HeadLane at{args};
  if (!at.exists()) return;
  const uint4 turned = rotation_of(at).apply(at.live ? at.result() : uint4{});
  if (at.live) at.result() = turned;
}

template <class Cache>
__device__ __forceinline__ void fused(const RotaryArgs& args) {
  const HeadLane at{args};
  if (!at.exists()) return;
  const long long slot = at.token < args.slot_count ? __ldg(args.slots + at.token) : -1;
  const uint4 x = at.load(false), companion = at.load(true);
  const HeadNorm norm = norm_of(at);
  const Rotation rotation = rotation_of(at);
  const bool is_e4m3 = sizeof(typename Cache::Value) == 1;
  const uint4 turned = rotation.apply(norm.apply(x, is_e4m3 ? at.overflow() : 0.0f));
  if (!at.live) return;
  if (at.is_query) {
    at.in(args.queries) = turned;
    if (args.gates) at.in(args.gates) = companion;
    return;
  }
  const int column = at.head * args.head_size + at.lane * kUnitValues;
  CopiedUnit(0, column, at.head).write<Cache>(args.cache, slot, turned);
  CopiedUnit(1, column, at.head).write<Cache>(args.cache, slot, companion);
}

extern "C" __global__ void rotary_fused_fp16(const __grid_constant__ RotaryArgs args) {
  fused<Fp16Cache>(args);
}

extern "C" __global__ void rotary_fused_e4m3(const __grid_constant__ RotaryArgs args) {
  fused<E4m3Cache>(args);
}
