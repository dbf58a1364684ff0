// The Q/K norm, RoPE and the write to the cache. A warp takes a head, and a lane eight values.
//
// Each step rounds to FP16, so the fused kernel has the bits of the separate ones.
#include "common/reductions.cuh"
#include "sm70/attention/cache.cuh"
#include "sm70/rotary.h"

struct HeadLane {
  const RotaryArgs& args;
  size_t token = blockIdx.x;
  int index = blockIdx.y * kRotaryWarps + threadIdx.x / kWarpSize;  // queries first, then keys
  int lane = threadIdx.x % kWarpSize, units = args.head_size / kUnitValues;
  bool is_query = index < args.heads, live = lane < units;
  int head = is_query ? index : index - args.heads;

  __device__ __forceinline__ bool exists() const { return index < args.heads + args.kv_heads; }

  // This head's unit, or with `companion` that of its gate or its value head.
  __device__ __forceinline__ uint4 load(bool companion) const {
    const int row =
        is_query ? 2 * head + companion : 2 * args.heads + head + companion * args.kv_heads;
    const size_t first = (token * 2 * (args.heads + args.kv_heads) + row) * units;
    return live ? __ldg(static_cast<const uint4*>(args.projected) + first + lane) : uint4{};
  }

  __device__ __forceinline__ uint4& in(void* heads) const {
    const size_t row = token * (is_query ? args.heads : args.kv_heads) + head;
    return static_cast<uint4*>(heads)[row * units + lane];
  }

  __device__ __forceinline__ uint4& result() const {
    return in(is_query ? args.queries : args.keys);
  }
};

class HeadNorm {
 public:
  __device__ __forceinline__ explicit HeadNorm(const HeadLane& at) : args_(at.args) {
    if (at.live) {
      weights_ = load_unit(at.is_query ? args_.norm_weights[0] : args_.norm_weights[1], at.lane);
    }
  }

  __device__ __forceinline__ uint4 apply(const uint4& x) const {
    const float squares = butterfly_sum<kWarpSize / 2>(add_dot<Fp16>(0.0f, x, x));
    const float inverse_rms = rsqrt_approx(divide_full(squares, args_.head_size) + args_.eps);
    return make_unit<Fp16>([&](int i) {
      const float scaled = value_of<Fp16>(x, i) * inverse_rms;
      return fmaf(scaled, value_of<Fp16>(weights_, i), scaled);
    });
  }

 private:
  const RotaryArgs& args_;
  uint4 weights_ = {};
};

// Value i turns with value i + frequencies, and those after 2 * frequencies stay.
class Rotation {
 public:
  __device__ __forceinline__ explicit Rotation(const HeadLane& at)
      : lane_(at.lane), half_(at.args.frequencies / kUnitValues) {
    if (lane_ >= 2 * half_) return;
    const RotaryArgs& args = at.args;
    const int unit = lane_ < half_ ? lane_ : lane_ - half_;
    const uint2 axes = __ldg(reinterpret_cast<const uint2*>(args.axes) + unit);
    unsigned positions[3];
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      positions[axis] = __ldg(args.positions + axis * args.axis_stride + at.token);
    }
#pragma unroll
    for (int i = 0; i < kUnitValues; ++i) {
      const unsigned axis = (i < 4 ? axes.x : axes.y) >> i % 4 * 8 & 0xff;
      const unsigned position = axis == 0 ? positions[0] : axis == 1 ? positions[1] : positions[2];
      const Bits16* cosine =
          static_cast<const Bits16*>(args.table) + unit * kUnitValues + i +
          size_t(min(position, unsigned(args.table_rows - 1))) * (2 * args.frequencies);
      cosines_[i] = __ldg(cosine);
      sines_[i] = __ldg(cosine + args.frequencies);
    }
  }

  __device__ __forceinline__ uint4 apply(const uint4& x) const {
    const bool is_first = lane_ < half_;
    const int partner = is_first ? lane_ + half_ : lane_ - half_;
    const uint4 other = {__shfl_sync(kAllLanes, x.x, partner), __shfl_sync(kAllLanes, x.y, partner),
                         __shfl_sync(kAllLanes, x.z, partner),
                         __shfl_sync(kAllLanes, x.w, partner)};
    if (lane_ >= 2 * half_) return x;
    return make_unit<Fp16>([&](int i) {
      const float turned = value_of<Fp16>(other, i) * from_bits<Fp16>(sines_[i]);
      return fmaf(value_of<Fp16>(x, i), from_bits<Fp16>(cosines_[i]), is_first ? -turned : turned);
    });
  }

 private:
  int lane_, half_;
  Bits16 cosines_[kUnitValues] = {}, sines_[kUnitValues] = {};
};

// From the projection to queries, gates and keys.
extern "C" __global__ void rotary_norm(const __grid_constant__ RotaryArgs args) {
  const HeadLane at{args};
  if (!at.exists()) return;
  const uint4 companion = at.load(true), normed = HeadNorm(at).apply(at.load(false));
  if (!at.live) return;
  at.result() = normed;
  if (at.is_query) at.in(args.gates) = companion;
}

// Queries and keys, in place.
extern "C" __global__ void rotary_turn(const __grid_constant__ RotaryArgs args) {
  const HeadLane at{args};
  if (!at.exists()) return;
  const uint4 turned = Rotation(at).apply(at.live ? at.result() : uint4{});
  if (at.live) at.result() = turned;
}

template <class Cache>
__device__ __forceinline__ void fused(const RotaryArgs& args) {
  const HeadLane at{args};
  if (!at.exists()) return;
  const long long slot = at.token < args.slot_count ? __ldg(args.slots + at.token) : -1;
  const uint4 x = at.load(false), companion = at.load(true);
  const HeadNorm norm(at);
  const Rotation rotation(at);
  const uint4 turned = rotation.apply(norm.apply(x));
  if (!at.live) return;
  if (at.is_query) {
    at.in(args.queries) = turned;
    at.in(args.gates) = companion;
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
