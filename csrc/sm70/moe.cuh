// The mixture of experts. docs/design/moe.md has the design.
#include "sm70/moe/experts.cuh"
#include "sm70/moe/route.cuh"
#include "sm70/moe/shared.cuh"

// The router's choice, the routed experts' gate and up, and the shared expert. A token has a row
// of the grid for each choice, whose blocks each choose for themselves, and one for the shared
// expert.
template <class RowGroup>
__device__ __forceinline__ void fused(const FusedArgs& args) {
  extern __shared__ HalfGroup scratch[];
  const int choices = args.route.choices, token = blockIdx.y / (choices + 1);
  const int choice = blockIdx.y - token * (choices + 1);
  if (choice == choices) {
    shared_expert(args.shared, token, scratch);
    if (blockIdx.x == gridDim.x - 1 && threadIdx.x == 0) store_opening(args.route, token);
    return;
  }
  ChoiceRoom& room = *reinterpret_cast<ChoiceRoom*>(scratch);
  if (threadIdx.x < kWarpSize) {
    const Choice made(args.route, token, room);
    if (blockIdx.x == gridDim.x - 1 && choice == 0) made.store(room);
  }
  __syncthreads();
  gate_up<RowGroup>(args.routed, token, token * choices + choice, expert_ranked(room.best[choice]));
}

extern "C" __global__ void moe_shared(SharedArgs args) {
  extern __shared__ HalfGroup scratch[];
  shared_expert(args, blockIdx.y, scratch);
}

extern "C" __global__ void moe_route(RouteArgs args) { route(args); }
extern "C" __global__ void moe_combine(CombineArgs args) { combine(args); }

template <class RowGroup>
constexpr int kGateUpBlocks = RowGroup::kCodeBits == 4 ? 3 : 2;  // of an SM

#define KERNELS(format, RowGroup, ...)                                                            \
  extern "C" __global__ __launch_bounds__(                                                        \
      kGemvMaxThreads, kGateUpBlocks<RowGroup>) void moe_gate_up_##format(ExpertArgs args) {      \
    gate_up<RowGroup>(args, blockIdx.y / args.choices, blockIdx.y,                                \
                      __ldg(args.chosen + blockIdx.y));                                           \
  }                                                                                               \
  extern "C" __global__ __launch_bounds__(                                                        \
      kGemvMaxThreads,                                                                            \
      kGateUpBlocks<RowGroup>) void moe_fused_##format(const __grid_constant__ FusedArgs args) {  \
    fused<RowGroup>(args);                                                                        \
  }                                                                                               \
  extern "C" __global__ __launch_bounds__(kDownThreads) void moe_down_##format(ExpertArgs args) { \
    down<RowGroup>(args);                                                                         \
  }                                                                                               \
  extern "C" __global__ __launch_bounds__(kGroupedWarps* kWarpSize,                               \
                                          1) void moe_grouped_##format(GroupedArgs args) {        \
    grouped<RowGroup>(args);                                                                      \
  }

FOR_EACH_DECODER(KERNELS)
