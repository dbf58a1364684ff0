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

template <class Quad, int kParts, class Input>
__device__ __forceinline__ void one_token(const GemvArgs& args) {
  gemv<Quad, kParts>(args.weight, Input{args.x, args.norm}, range_of(args.share, blockIdx.x),
                     RowStore{args.out});
}

template <class Quad, int kTokens>
__device__ __forceinline__ void batch(const MmaArgs& args) {
  const RowTile rows{args.weight, blockIdx.y * blockDim.z + threadIdx.z, args.gated};
  const size_t first = blockIdx.x * kTokens;
  mma<Quad, kTokens / kTileTokens>(
      rows, static_cast<const HalfGroup*>(args.x) + first * args.weight.groups, args.tokens - first,
      blockDim.y, [&](int token, int output, __half value) {
        static_cast<__half*>(args.out)[(first + token) * rows.outputs() + output] = value;
      });
}

// The block counts cap the registers, so that an SM keeps over 16 KB of loads in flight.
#define GEMV_KERNEL(name, Quad, parts, Input, blocks_per_sm)                                      \
  extern "C" __global__ __launch_bounds__(kGemvMaxThreads,                                        \
                                          blocks_per_sm) void linear_gemv_##name(GemvArgs args) { \
    one_token<Quad, parts, Input>(args);                                                          \
  }

#define GEMV_KERNELS(format, Quad, blocks_per_sm, normed_blocks)      \
  GEMV_KERNEL(format, Quad, 1, PlainInput, blocks_per_sm)             \
  GEMV_KERNEL(format##_long, Quad, 1, LongInput, blocks_per_sm)       \
  GEMV_KERNEL(format##_long_gated, Quad, 2, LongInput, blocks_per_sm) \
  GEMV_KERNEL(format##_normed, Quad, 1, NormedInput, normed_blocks)   \
  GEMV_KERNEL(format##_gated, Quad, 2, PlainInput, blocks_per_sm)     \
  GEMV_KERNEL(format##_normed_gated, Quad, 2, NormedInput, normed_blocks)

#define ONE_QUAD_KERNEL(format, Quad)                                                              \
  extern "C" __global__ __launch_bounds__(kGemvMaxThreads,                                         \
                                          3) void linear_gemv_##format##_one_quad(GemvArgs args) { \
    gemv_one_quad<Quad>(args.weight, PlainInput{args.x, args.norm}, blockIdx.x,                    \
                        RowStore{args.out});                                                       \
  }

#define MMA_KERNEL(format, Quad, tokens)                                                        \
  extern "C" __global__ __launch_bounds__(mma_resident_threads<Quad>(tokens / kTileTokens),     \
                                          1) void linear_mma##tokens##_##format(MmaArgs args) { \
    batch<Quad, tokens>(args);                                                                  \
  }

#define MMA_KERNELS(format, Quad) \
  MMA_KERNEL(format, Quad, 8)     \
  MMA_KERNEL(format, Quad, 16)    \
  MMA_KERNEL(format, Quad, 32)

#define DEQUANTIZE_KERNEL(format, Quad)                                        \
  extern "C" __global__ void linear_dequantize_##format(DequantizeArgs args) { \
    dequantize<Quad>(args);                                                    \
  }

GEMV_KERNELS(fp16, Fp16Quad, 1, 2)
GEMV_KERNELS(fp8, Fp8Quad, 3, 3)
GEMV_KERNELS(fp8_block, Fp8BlockQuad, 3, 2)
GEMV_KERNELS(nvfp4, Nvfp4Quad, 3, 3)

ONE_QUAD_KERNEL(fp8, Fp8Quad)
ONE_QUAD_KERNEL(fp8_block, Fp8BlockQuad)

MMA_KERNELS(fp16, Fp16Quad)
MMA_KERNELS(fp8, Fp8Quad)
MMA_KERNELS(fp8_block, Fp8BlockQuad)
MMA_KERNELS(nvfp4, Nvfp4Quad)

DEQUANTIZE_KERNEL(fp16, Fp16Quad)
DEQUANTIZE_KERNEL(fp8, Fp8Quad)
DEQUANTIZE_KERNEL(fp8_block, Fp8BlockQuad)
DEQUANTIZE_KERNEL(nvfp4, Nvfp4Quad)
