// One token's qkv, z, b and a in one launch. Both halves run the unfused kernel's own device
// function at its own block width, which is why no bit changes.
#include "sm70/gdn_projection.h"
#include "sm70/linear/gemv.cuh"

struct SplitStore {
  const SplitProjection& projection;

  __device__ __forceinline__ void operator()(int row, __half value) const {
    if (row < projection.split) {
      static_cast<__half*>(projection.below)[row] = value;
    } else {
      static_cast<__half*>(projection.above)[row - projection.split] = value;
    }
  }
};

template <class QkvzQuad, class BaQuad>
__device__ __forceinline__ void project(const GdnProjectionArgs& args) {
  const int block = blockIdx.x;
  if (block < args.ba_blocks) {
    // One quad a block: with no loop around it, the wider FP16 quad costs no extra registers.
    gemv<BaQuad>(args.ba.weight, args.x, block, 1, SplitStore{args.ba});
    // These few blocks finish first, so here the host's fill costs neither a launch nor time.
    for (int i = block * blockDim.x + threadIdx.x; i < args.qkvz.weight.rows - args.qkvz.split;
         i += args.ba_blocks * blockDim.x) {
      static_cast<unsigned short*>(args.cleared)[i] = 0;
    }
  } else {
    gemv_share<QkvzQuad>(args.qkvz.weight, args.x, args.qkvz_share, block - args.ba_blocks,
                         SplitStore{args.qkvz});
  }
}

#define PROJECTION_KERNEL(formats, QkvzQuad, BaQuad, blocks_per_sm)                           \
  extern "C" __global__ __launch_bounds__(                                                    \
      kGemvMaxThreads, blocks_per_sm) void gdn_projection_##formats(GdnProjectionArgs args) { \
    project<QkvzQuad, BaQuad>(args);                                                          \
  }

PROJECTION_KERNEL(fp8_fp16, Fp8Quad, Fp16Quad, 3)
PROJECTION_KERNEL(fp8_fp8, Fp8Quad, Fp8Quad, 3)
PROJECTION_KERNEL(fp8_block_fp16, Fp8BlockQuad, Fp16Quad, 3)
PROJECTION_KERNEL(fp8_block_fp8_block, Fp8BlockQuad, Fp8BlockQuad, 3)
PROJECTION_KERNEL(nvfp4_fp16, Nvfp4Quad, Fp16Quad, 4)
PROJECTION_KERNEL(nvfp4_nvfp4, Nvfp4Quad, Nvfp4Quad, 4)
