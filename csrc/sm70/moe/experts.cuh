// The routed experts: pair by pair on the FP32 cores, or grouped by expert on the tensor cores.
#pragma once

#include "common/units.cuh"
#include "sm70/linear/gemv.cuh"
#include "sm70/linear/mma.cuh"
#include "sm70/moe.h"

// A wrong number must not reach memory outside the stack.
__device__ __forceinline__ PackedWeight expert_of(const StackedWeight& stack, int number) {
  const unsigned expert = min(unsigned(number), unsigned(stack.experts - 1));
  const PackedWeight& first = stack.first;
  return {static_cast<const char*>(first.codes) + expert * stack.code_bytes,
          static_cast<const char*>(first.group_scales) + expert * stack.scale_bytes,
          static_cast<const char*>(first.zeros) + expert * stack.zero_bytes,
          first.row_scales + expert * first.rows,
          first.rows,
          first.groups,
          first.scale_shift,
          first.scale_groups,
          first.symmetric};
}

// out[pair] = up * silu(gate), with the bits of the gated one-token linear.
template <class RowGroup>
__device__ __forceinline__ void gate_up(const ExpertArgs& args, int token, int pair, int expert) {
  const PackedWeight weight = expert_of(args.weight, expert);
  const HalfGroup* x = static_cast<const HalfGroup*>(args.x) + token * weight.groups;
  __half* out = static_cast<__half*>(args.out) + pair * (weight.rows / 2);
  gemv<RowGroup, 2>(weight, PlainInput{x, FusedAddRmsNorm{}}, range_of(args.share, blockIdx.x),
                    [out](int output, __half value) { out[output] = value; });
}

// An expert's K is too short to fill a block, so a token's choices are summed as one long row.
template <class RowGroup>
__device__ __forceinline__ void down(const ExpertArgs& args) {
  constexpr int kWarps = kDownThreads / kWarpSize;
  __shared__ float partials[kWarps][kRowGroupSize];
  const unsigned groups = args.weight.first.groups, row_group_index = blockIdx.x,
                 token = blockIdx.y;
  const unsigned output = (token * gridDim.x + row_group_index) * kRowGroupSize + threadIdx.x;
  Bits16 shared = 0, opening = 0;
  if (args.shared && threadIdx.x < kRowGroupSize) {
    shared = static_cast<const Bits16*>(args.shared)[output];
    opening = static_cast<const Bits16*>(args.openings)[token];
  }
  float sums[kRowGroupSize] = {};
#pragma unroll 1
  for (unsigned at = threadIdx.x; at < args.choices * groups; at += kDownThreads) {
    const unsigned pair = token * args.choices + at / groups, group = at % groups;
    const PackedWeight weight = expert_of(args.weight, __ldg(args.chosen + pair));
    const HalfGroup halves = HalfGroup::load(args.x, pair * groups + group);
    const float share = __ldg(args.weights + pair) * RowGroup::kUndo;
    RowGroup row_group;
    row_group.load(weight, row_group_index, group);
    const float4 scales =
        __ldg(reinterpret_cast<const float4*>(weight.row_scales) + row_group_index);
    const Dot<RowGroup> dot(halves);
    const float row_scales[] = {scales.x, scales.y, scales.z, scales.w};
#pragma unroll
    for (int row = 0; row < kRowGroupSize; ++row) {
      sums[row] = fmaf(dot(row_group, row), row_scales[row] * share, sums[row]);
    }
  }
  const int lane = threadIdx.x % kWarpSize;
  const float sum = butterfly_sum<4>(scatter_sums<8>(sums, lane));
  if (lane % 8 == 0) partials[threadIdx.x / kWarpSize][lane / 8] = sum;
  __syncthreads();
  if (threadIdx.x >= kRowGroupSize) return;
  float total = 0.0f;
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) total += partials[warp][threadIdx.x];
  if (args.shared) {  // rounded wherever separate operators would store
    total =
        rounded<Fp16>(total) + rounded<Fp16>(from_bits<Fp16>(shared) * from_bits<Fp16>(opening));
  }
  static_cast<__half*>(args.out)[output] = __float2half(total);
}

// A block takes some rows of one expert through all of that expert's tokens.
template <class RowGroup>
__device__ __forceinline__ void grouped(const GroupedArgs& args) {
  const PackedWeight weight = expert_of(args.weight, blockIdx.y);
  const RowTile rows{weight, blockIdx.x * blockDim.z + threadIdx.z, args.swiglu};
  const int end = min(__ldg(args.starts + blockIdx.y + 1), args.rows);
#pragma unroll 1
  for (int first = max(__ldg(args.starts + blockIdx.y), 0); first < end; first += kGroupedTokens) {
    mma<RowGroup, kGroupedTokens / kTileTokens>(
        rows, static_cast<const HalfGroup*>(args.x) + size_t(first) * weight.groups, end - first,
        blockDim.y, [&](int token, int output, __half value) {
          const size_t row = args.places ? __ldg(args.places + first + token) : first + token;
          if (row < args.rows)
            static_cast<__half*>(args.out)[row * rows.outputs() + output] = value;
        });
    __syncthreads();  // the partials have been read
  }
}

__device__ __forceinline__ void combine(const CombineArgs& args) {
  const int unit = blockIdx.y * kCombineThreads + threadIdx.x;
  if (unit >= args.units) return;
  const size_t token = blockIdx.x;
  float sums[kUnitValues] = {};
  for (size_t pair = token * args.choices; pair < (token + 1) * args.choices; ++pair) {
    const uint4 output = __ldg(static_cast<const uint4*>(args.outputs) + pair * args.units + unit);
    const float weight = __ldg(args.weights + pair);
#pragma unroll
    for (int i = 0; i < kUnitValues; ++i)
      sums[i] = fmaf(weight, value_of<Fp16>(output, i), sums[i]);
  }
  static_cast<uint4*>(args.out)[token * args.units + unit] =
      make_unit<Fp16>([&](int i) { return sums[i]; });
}
