// Paged attention, and the copies into and out of its FP16 or E4M3 cache.
#include "sm70/attention/one_query.cuh"
#include "sm70/attention/queries.cuh"
#include "sm70/attention/softmax.cuh"

#define DECODE_KERNEL(type, Cache, head_size, tile)                                              \
  extern "C" __global__ __launch_bounds__(                                                       \
      kDecodeThreads,                                                                            \
      kDecodeBlocksPerSm) void attention_decode_##type##_##head_size##x##tile(DecodeArgs args) { \
    one_query<Cache, head_size, tile>(args);                                                     \
  }

#define QUERIES_KERNEL(type, Cache, head_size, blocks_per_sm)                                  \
  extern "C" __global__ __launch_bounds__(                                                     \
      head_size, blocks_per_sm) void attention_queries_##type##_##head_size(DecodeArgs args) { \
    queries<Cache, head_size>(args);                                                           \
  }

#define DECODE_KERNELS(type, Cache, head_size, blocks_per_sm) \
  QUERIES_KERNEL(type, Cache, head_size, blocks_per_sm)       \
  DECODE_KERNEL(type, Cache, head_size, 2)                    \
  DECODE_KERNEL(type, Cache, head_size, 4)                    \
  DECODE_KERNEL(type, Cache, head_size, 6)

#define KERNELS(type, Cache)                                                                 \
  DECODE_KERNELS(type, Cache, 64, 6)                                                         \
  DECODE_KERNELS(type, Cache, 128, 2)                                                        \
  DECODE_KERNELS(type, Cache, 256, 1)                                                        \
  extern "C" __global__ __launch_bounds__(kMergeThreads) void attention_merge_##type(        \
      DecodeArgs args) {                                                                     \
    merge<Cache>(args);                                                                      \
  }                                                                                          \
  extern "C" __global__ __launch_bounds__(kSoftmaxMaxThreads) void attention_softmax_##type( \
      SoftmaxArgs args) {                                                                    \
    softmax<Cache>(args);                                                                    \
  }                                                                                          \
  extern "C" __global__ void attention_write_##type(CacheWriteArgs args) {                   \
    write_cache<Cache>(args);                                                                \
  }                                                                                          \
  extern "C" __global__ void attention_gather_##type(CacheGatherArgs args) {                 \
    gather_cache<Cache>(args);                                                               \
  }

KERNELS(fp16, Fp16Cache)
KERNELS(e4m3, E4m3Cache)
