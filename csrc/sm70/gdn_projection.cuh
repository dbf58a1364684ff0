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

extern "C" __global__ __launch_bounds__(kGemvMaxThreads,
                                        3) void gdn_projection_fp8(GdnProjectionArgs args) {
  const int block = blockIdx.x;
  if (block < args.ba_blocks) {
    // One quad a block: with no loop around it, the wider FP16 quad costs no extra registers.
    gemv<Fp16Quad>(args.ba.weight, args.x, block, 1, SplitStore{args.ba});
    // These few blocks finish first, so here the host's fill costs neither a launch nor time.
    for (int i = block * blockDim.x + threadIdx.x; i < args.qkvz.weight.rows - args.qkvz.split;
         i += args.ba_blocks * blockDim.x) {
      static_cast<unsigned short*>(args.cleared)[i] = 0;
    }
  } else {
    gemv_share<Fp8Quad>(args.qkvz.weight, args.x, args.qkvz_share, block - args.ba_blocks,
                        SplitStore{args.qkvz});
  }
}
