// Weight-only linears: out = x * weight^T with FP16 activations and FP32 sums.
#include "sm70/linear/dequantize.cuh"
#include "sm70/linear/gemv.cuh"
#include "sm70/linear/mma.cuh"

// The block counts cap the registers, so that an SM keeps over 16 KB of loads in flight.
#define GEMV_KERNEL(format, Quad, blocks_per_sm)                                                   \
  extern "C" __global__ __launch_bounds__(                                                         \
      kGemvMaxThreads, blocks_per_sm) void linear_gemv_##format(GemvArgs args) {                   \
    gemv_share<Quad>(args.weight, args.x, args.share, blockIdx.x,                                  \
                     [&](int row, __half value) { static_cast<__half*>(args.out)[row] = value; }); \
  }

#define MMA_KERNEL(format, Quad, tokens, blocks_per_sm)                                       \
  extern "C" __global__ __launch_bounds__(                                                    \
      kMmaWarps* kWarpSize, blocks_per_sm) void linear_mma##tokens##_##format(MmaArgs args) { \
    mma_linear<Quad, tokens / kMmaTokens>(args);                                              \
  }

#define DEQUANTIZE_KERNEL(format, Quad)                                        \
  extern "C" __global__ void linear_dequantize_##format(DequantizeArgs args) { \
    dequantize<Quad>(args);                                                    \
  }

GEMV_KERNEL(fp16, Fp16Quad, 1)
GEMV_KERNEL(fp8, Fp8Quad, 3)
GEMV_KERNEL(fp8_block, Fp8BlockQuad, 3)
GEMV_KERNEL(nvfp4, Nvfp4Quad, 4)

MMA_KERNEL(fp16, Fp16Quad, 8, 1)
MMA_KERNEL(fp16, Fp16Quad, 16, 1)
MMA_KERNEL(fp8, Fp8Quad, 8, 2)
MMA_KERNEL(fp8, Fp8Quad, 16, 2)
MMA_KERNEL(fp8_block, Fp8BlockQuad, 8, 2)
MMA_KERNEL(fp8_block, Fp8BlockQuad, 16, 1)
MMA_KERNEL(nvfp4, Nvfp4Quad, 8, 2)
MMA_KERNEL(nvfp4, Nvfp4Quad, 16, 2)

DEQUANTIZE_KERNEL(fp16, Fp16Quad)
DEQUANTIZE_KERNEL(fp8, Fp8Quad)
DEQUANTIZE_KERNEL(fp8_block, Fp8BlockQuad)
DEQUANTIZE_KERNEL(nvfp4, Nvfp4Quad)
