// The launches of one hyper-connection module. Every sum is within one row, in an order that the
// row's width alone decides, so neither the number of ranks nor that of tokens changes a bit.
#include "sm70/hc/down.cuh"
#include "sm70/hc/norm.cuh"
#include "sm70/hc/up.cuh"

#define HC_KERNELS(suffix, Type)                                                                  \
  extern "C" __global__ __launch_bounds__(kHcMaxThreads) void hc_norm_##suffix(HcNormArgs args) { \
    hc_norm<Type>(args);                                                                          \
  }                                                                                               \
  extern "C" __global__ __launch_bounds__(kHcMaxThreads) void hc_down_##suffix(HcDownArgs args) { \
    hc_down<Type>(args);                                                                          \
  }                                                                                               \
  extern "C" __global__ __launch_bounds__(                                                        \
      kHcUpThreads, 3) void hc_up_##suffix(const __grid_constant__ HcUpArgs args) {               \
    hc_up<Type>(args);                                                                            \
  }

HC_KERNELS(float16, Fp16)
HC_KERNELS(bfloat16, Bf16)

extern "C" __global__ void hc_gather(const __grid_constant__ HcGatherArgs args) {
  gather_down(args);
}
