// The mixture of experts. docs/design/moe.md has the design.
#include "sm70/moe/experts.cuh"
#include "sm70/moe/route.cuh"

extern "C" __global__ void moe_route(RouteArgs args) { route(args); }
extern "C" __global__ void moe_combine(CombineArgs args) { combine(args); }

#define KERNELS(format, Quad, gate_up_blocks, grouped_blocks)                                     \
  extern "C" __global__ __launch_bounds__(                                                        \
      kGemvMaxThreads, gate_up_blocks) void moe_gate_up_##format(ExpertArgs args) {               \
    gate_up<Quad>(args);                                                                          \
  }                                                                                               \
  extern "C" __global__ __launch_bounds__(kDownThreads) void moe_down_##format(ExpertArgs args) { \
    down<Quad>(args);                                                                             \
  }                                                                                               \
  extern "C" __global__ __launch_bounds__(                                                        \
      kGroupedWarps* kWarpSize, grouped_blocks) void moe_grouped_##format(GroupedArgs args) {     \
    grouped<Quad>(args);                                                                          \
  }

KERNELS(fp16, Fp16Quad, 2, 1)
KERNELS(fp8, Fp8Quad, 2, 1)
KERNELS(fp8_block, Fp8BlockQuad, 2, 1)
KERNELS(nvfp4, Nvfp4Quad, 3, 1)
