// A few tokens' qkv, z, b and a in one launch. Both halves run the unfused kernel's own device
// function at its own block width, which is why no bit changes.
#include "sm70/gdn_projection.h"
#include "sm70/linear/gemv.cuh"
#include "sm70/linear/mma.cuh"

struct SplitStore {
  const SplitProjection& to;

  __device__ __forceinline__ void operator()(int token, int row, __half value) const {
    if (row < to.split) {
      static_cast<__half*>(to.below)[token * to.below_stride + row] = value;
    } else {
      static_cast<__half*>(to.above)[token * to.above_stride + row - to.split] = value;
    }
  }
  __device__ __forceinline__ void operator()(int row, __half value) const {
    (*this)(0, row, value);
  }
};

// By the few blocks of b/a, where the host's fill costs no launch.
__device__ __forceinline__ void clear(const GdnProjectionArgs& args) {
  const int values = args.cleared ? args.tokens * (args.qkvz.weight.rows - args.qkvz.split) : 0;
#pragma unroll 1
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < values;
       i += args.ba_blocks * blockDim.x) {
    static_cast<unsigned short*>(args.cleared)[i] = 0;
  }
}

template <class QkvzQuad, class BaQuad, class Input>
__device__ __forceinline__ void project_one(const GdnProjectionArgs& args) {
  const int block = blockIdx.x;
  const Input input{args.x, args.norm};
  if (block < args.ba_blocks) {
    gemv_one_quad<BaQuad>(args.ba.weight, input, block, SplitStore{args.ba});
    clear(args);
  } else {
    gemv<QkvzQuad>(args.qkvz.weight, input, range_of(args.qkvz_share, block - args.ba_blocks),
                   SplitStore{args.qkvz});
  }
}

template <class QkvzQuad, class BaQuad, int kTiles>
__device__ __forceinline__ void project_batch(const GdnProjectionArgs& args) {
  __shared__ MmaPartials<kTiles> partials;
  const int block = blockIdx.x;
  if (block < args.ba_blocks) {
    constexpr bool kHasRoomToLoadAhead = sizeof(BaQuad) < sizeof(Fp16Quad);
    mma_narrow<BaQuad, kTiles, kHasRoomToLoadAhead>(
        {args.ba.weight, args.x, args.tokens, false, block}, partials, SplitStore{args.ba});
    clear(args);
  } else {
    mma_narrow<QkvzQuad, kTiles, sizeof(QkvzQuad) < sizeof(Fp16Quad)>(
        {args.qkvz.weight, args.x, args.tokens, false, block - args.ba_blocks}, partials,
        SplitStore{args.qkvz});
  }
}

#define KERNEL(name, threads, blocks_per_sm, ...)                                  \
  extern "C" __global__ __launch_bounds__(                                         \
      threads, blocks_per_sm) void gdn_projection_##name(GdnProjectionArgs args) { \
    __VA_ARGS__(args);                                                             \
  }

#define KERNELS(formats, Qkvz, Ba, blocks_of_1, normed_blocks, blocks_of_16)                   \
  KERNEL(formats, kGemvMaxThreads, blocks_of_1, project_one<Qkvz, Ba, PlainInput>)             \
  KERNEL(formats##_long, kGemvMaxThreads, blocks_of_1, project_one<Qkvz, Ba, LongInput>)       \
  KERNEL(formats##_normed, kGemvMaxThreads, normed_blocks, project_one<Qkvz, Ba, NormedInput>) \
  KERNEL(formats##_mma8, kMmaWarps* kWarpSize, 2, project_batch<Qkvz, Ba, 1>)                  \
  KERNEL(formats##_mma16, kMmaWarps* kWarpSize, blocks_of_16, project_batch<Qkvz, Ba, 2>)

KERNELS(fp16_fp16, Fp16Quad, Fp16Quad, 2, 2, 1)
KERNELS(fp8_fp16, Fp8Quad, Fp16Quad, 3, 3, 2)
KERNELS(fp8_fp8, Fp8Quad, Fp8Quad, 3, 2, 2)
KERNELS(fp8_block_fp16, Fp8BlockQuad, Fp16Quad, 3, 2, 1)
KERNELS(fp8_block_fp8_block, Fp8BlockQuad, Fp8BlockQuad, 3, 2, 1)
KERNELS(nvfp4_fp16, Nvfp4Quad, Fp16Quad, 3, 3, 2)
KERNELS(nvfp4_nvfp4, Nvfp4Quad, Nvfp4Quad, 3, 3, 2)
