// A few tokens' qkv, z, b and a in one launch. Both halves run the unfused kernel's own device
// function with its own split of K, which is why no bit changes.
#include "sm70/gdn_projection.h"
#include "sm70/linear/gemv.cuh"
#include "sm70/linear/mma.cuh"

struct SplitStore {
  const SplitProjection& to;
  int first_token = 0;

  __device__ __forceinline__ void operator()(int token, int row, __half value) const {
    token += first_token;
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
__device__ __forceinline__ void clear(const GdnProjectionArgs& args, int block, int blocks) {
  const int values = args.cleared ? args.tokens * (args.qkvz.weight.rows - args.qkvz.split) : 0;
  const int threads = blockDim.x * blockDim.y;
#pragma unroll 1
  for (int i = block * threads + threadIdx.y * blockDim.x + threadIdx.x; i < values;
       i += blocks * threads) {
    static_cast<unsigned short*>(args.cleared)[i] = 0;
  }
}

template <class QkvzRowGroup, class BaRowGroup, class Input>
__device__ __forceinline__ void project_one(const GdnProjectionArgs& args) {
  const int block = blockIdx.x;
  const Input input{args.x, args.norm};
  if (block < args.ba_blocks) {
    gemv_one_row_group<BaRowGroup>(args.ba.weight, input, block, SplitStore{args.ba});
    clear(args, block, args.ba_blocks);
  } else {
    gemv<QkvzRowGroup>(args.qkvz.weight, input, range_of(args.qkvz_share, block - args.ba_blocks),
                       SplitStore{args.qkvz});
  }
}

template <class QkvzRowGroup, class BaRowGroup, int kTokens>
__device__ __forceinline__ void project_batch(const GdnProjectionArgs& args) {
  constexpr int kTiles = kTokens / kTileTokens;
  const int first = blockIdx.x * kTokens;
  const auto* x = static_cast<const HalfGroup*>(args.x) + first * args.qkvz.weight.groups;
  if (blockIdx.y < args.ba_blocks) {
    mma<BaRowGroup, kTiles, true>({args.ba.weight, blockIdx.y, false}, x, args.tokens - first,
                                  args.ba_split_k, SplitStore{args.ba, first});
    clear(args, blockIdx.y * gridDim.x + blockIdx.x, args.ba_blocks * gridDim.x);
  } else {
    mma<QkvzRowGroup, kTiles>({args.qkvz.weight, blockIdx.y - args.ba_blocks, false}, x,
                              args.tokens - first, blockDim.y, SplitStore{args.qkvz, first});
  }
}

#define KERNEL(name, threads, blocks_per_sm, ...)                                  \
  extern "C" __global__ __launch_bounds__(                                         \
      threads, blocks_per_sm) void gdn_projection_##name(GdnProjectionArgs args) { \
    __VA_ARGS__(args);                                                             \
  }

#define BATCH_KERNEL(formats, Qkvz, Ba, tokens)                                      \
  KERNEL(formats##_mma##tokens, mma_resident_threads<Qkvz>(tokens / kTileTokens), 1, \
         project_batch<Qkvz, Ba, tokens>)

// Of an SM. Two weights of 8 bits leave no room for three blocks beside the norm.
template <class Qkvz>
constexpr int kBlocks = Qkvz::kGemvBlocks < 2 ? 2 : Qkvz::kGemvBlocks;
template <class Qkvz, class Ba>
constexpr int kNormedBlocks = Ba::kCodeBits == 8 ? 2 : Qkvz::kNormedGemvBlocks;

#define KERNELS(formats, Qkvz, Ba)                                                         \
  KERNEL(formats, kGemvMaxThreads, kBlocks<Qkvz>, project_one<Qkvz, Ba, PlainInput>)       \
  KERNEL(formats##_long, kGemvMaxThreads, kBlocks<Qkvz>, project_one<Qkvz, Ba, LongInput>) \
  KERNEL(formats##_normed, kGemvMaxThreads, (kNormedBlocks<Qkvz, Ba>),                     \
         project_one<Qkvz, Ba, NormedInput>)                                               \
  BATCH_KERNEL(formats, Qkvz, Ba, 8)                                                       \
  BATCH_KERNEL(formats, Qkvz, Ba, 16)                                                      \
  BATCH_KERNEL(formats, Qkvz, Ba, 32)

#define WITH_FP16(format, RowGroup, ...) KERNELS(format##_fp16, RowGroup, Fp16RowGroup)
#define WITH_ITSELF(format, RowGroup, ...) KERNELS(format##_##format, RowGroup, RowGroup)

FOR_EACH_DECODER(WITH_FP16)
FOR_EACH_QUANTIZED_FORMAT(WITH_ITSELF)
FOR_EACH_SPECIAL_CASE(WITH_ITSELF)
