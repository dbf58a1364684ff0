// Weight-only linears: out = x * weight^T with FP16 activations and FP32 sums.
#include "sm70/linear/dequantize.cuh"
#include "sm70/linear/gemv.cuh"
#include "sm70/linear/mma.cuh"

struct RowStore {
  void* out;

  __device__ __forceinline__ void operator()(int output, __half value) const {
    static_cast<__half*>(out)[output] = value;
  }
};

template <class RowGroup, int kParts, class Input>
__device__ __forceinline__ void one_token(const GemvArgs& args) {
  gemv<RowGroup, kParts>(args.weight, Input{args.x, args.norm}, range_of(args.share, blockIdx.x),
                         RowStore{args.out});
}

template <class RowGroup, int kTokens>
__device__ __forceinline__ void batch(const MmaArgs& args) {
  const RowTile rows{args.weight, blockIdx.y * blockDim.z + threadIdx.z, args.swiglu};
  const size_t first = blockIdx.x * kTokens;
  mma<RowGroup, kTokens / kTileTokens>(
      rows, static_cast<const HalfGroup*>(args.x) + first * args.weight.groups, args.tokens - first,
      blockDim.y, [&](int token, int output, __half value) {
        static_cast<__half*>(args.out)[(first + token) * rows.outputs() + output] = value;
      });
}

// The block counts cap the registers, so that an SM keeps over 16 KB of loads in flight.
#define GEMV_KERNEL(name, RowGroup, parts, Input, blocks_per_sm)                         \
  extern "C" __global__ __launch_bounds__(                                               \
      kGemvMaxThreads, RowGroup::blocks_per_sm) void linear_gemv_##name(GemvArgs args) { \
    one_token<RowGroup, parts, Input>(args);                                             \
  }

#define ONE_ROW_GROUP_KERNEL(format, RowGroup)                                           \
  extern "C" __global__ __launch_bounds__(                                               \
      kGemvMaxThreads,                                                                   \
      RowGroup::kGemvBlocks) void linear_gemv_##format##_one_row_group(GemvArgs args) {  \
    gemv_one_row_group<RowGroup>(args.weight, PlainInput{args.x, args.norm}, blockIdx.x, \
                                 RowStore{args.out});                                    \
  }

#define MMA_KERNEL(format, RowGroup, tokens)                                                    \
  extern "C" __global__ __launch_bounds__(mma_resident_threads<RowGroup>(tokens / kTileTokens), \
                                          1) void linear_mma##tokens##_##format(MmaArgs args) { \
    batch<RowGroup, tokens>(args);                                                              \
  }

#define DEQUANTIZE_KERNEL(format, RowGroup)                                    \
  extern "C" __global__ void linear_dequantize_##format(DequantizeArgs args) { \
    dequantize<RowGroup>(args);                                                \
  }

#define KERNELS(format, RowGroup, ...)                                             \
  GEMV_KERNEL(format, RowGroup, 1, PlainInput, kGemvBlocks)                        \
  GEMV_KERNEL(format##_swiglu, RowGroup, 2, PlainInput, kGemvBlocks)               \
  GEMV_KERNEL(format##_long, RowGroup, 1, LongInput, kGemvBlocks)                  \
  GEMV_KERNEL(format##_long_swiglu, RowGroup, 2, LongInput, kGemvBlocks)           \
  GEMV_KERNEL(format##_normed, RowGroup, 1, NormedInput, kNormedGemvBlocks)        \
  GEMV_KERNEL(format##_normed_swiglu, RowGroup, 2, NormedInput, kNormedGemvBlocks) \
  ONE_ROW_GROUP_KERNEL(format, RowGroup)                                           \
  MMA_KERNEL(format, RowGroup, 8)                                                  \
  MMA_KERNEL(format, RowGroup, 16)                                                 \
  MMA_KERNEL(format, RowGroup, 32)                                                 \
  DEQUANTIZE_KERNEL(format, RowGroup)

FOR_EACH_DECODER(KERNELS)
