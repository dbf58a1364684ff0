// The launches of one hyper-connection module. Every sum is within one row, in an order that the
// row's width alone decides, so neither the number of ranks nor that of tokens changes a bit.
#include "sm70/hc/norm_down.cuh"
#include "sm70/hc/up.cuh"

#define HC_KERNEL(name, Args, threads, blocks, ...)                        \
  extern "C" __global__ __launch_bounds__(                                 \
      threads, blocks) void hc_##name(const __grid_constant__ Args args) { \
    __VA_ARGS__(args);                                                     \
  }

#define HC_NORM_DOWN(rows, dtype, Type)                                        \
  HC_KERNEL(norm_down##rows##_##dtype, HcNormDownArgs, 2 * kHcFusedThreads, 1, \
            hc_norm_down<Type, rows>)

#define HC_KERNELS(dtype, Type)                                              \
  HC_KERNEL(norm_##dtype, HcNormArgs, kHcMaxThreads, 1, hc_norm<Type>)       \
  HC_KERNEL(down_##dtype, HcDownArgs, kHcMaxThreads, 1, hc_down<Type>)       \
  HC_NORM_DOWN(1, dtype, Type)                                               \
  HC_NORM_DOWN(2, dtype, Type)                                               \
  HC_NORM_DOWN(3, dtype, Type)                                               \
  HC_NORM_DOWN(5, dtype, Type)                                               \
  HC_KERNEL(up_batch_##dtype, HcUpArgs, kHcUpThreads, 3, hc_up<Type, false>) \
  HC_KERNEL(up_token_##dtype, HcUpArgs, kHcUpThreads, 3, hc_up<Type, true>)  \
  HC_KERNEL(up_single_##dtype, HcUpArgs, kHcUpThreads, 4, hc_up_single<Type>)

HC_KERNELS(float16, Fp16)
HC_KERNELS(bfloat16, Bf16)

extern "C" __global__ void hc_gather(const __grid_constant__ HcGatherArgs args) {
  gather_down(args);
}
