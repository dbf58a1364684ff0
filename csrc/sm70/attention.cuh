// Paged attention for decode, and the copies into and out of its FP16 or E4M3 cache.
#include "sm70/attention/decode.cuh"

#define DECODE_KERNEL(type, Cache, head_size, tile)                                              \
  extern "C" __global__ __launch_bounds__(                                                       \
      kDecodeThreads,                                                                            \
      kDecodeBlocksPerSm) void attention_decode_##type##_##head_size##x##tile(DecodeArgs args) { \
    decode<Cache, head_size, tile>(args);                                                        \
  }

#define DECODE_KERNELS(type, Cache, head_size) \
  DECODE_KERNEL(type, Cache, head_size, 2)     \
  DECODE_KERNEL(type, Cache, head_size, 4)     \
  DECODE_KERNEL(type, Cache, head_size, 6)

#define KERNELS(type, Cache)                                                          \
  DECODE_KERNELS(type, Cache, 64)                                                     \
  DECODE_KERNELS(type, Cache, 128)                                                    \
  DECODE_KERNELS(type, Cache, 256)                                                    \
  extern "C" __global__ __launch_bounds__(kMergeThreads) void attention_merge_##type( \
      DecodeArgs args) {                                                              \
    merge<Cache>(args);                                                               \
  }                                                                                   \
  extern "C" __global__ void attention_write_##type(CacheWriteArgs args) {            \
    write_cache<Cache>(args);                                                         \
  }                                                                                   \
  extern "C" __global__ void attention_gather_##type(CacheGatherArgs args) {          \
    gather_cache<Cache>(args);                                                        \
  }

KERNELS(fp16, Fp16Cache)
KERNELS(e4m3, E4m3Cache)
