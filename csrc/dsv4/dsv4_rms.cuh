// DeepSeek-V4's query RMS: forward, backward, and forward with RoPE. docs/design/dsv4.md has the
// arithmetic. A value is read and written by one thread alone, so `out` may be an input.
#include "dsv4/tree.cuh"

// The row of this thread. Threads past the last row repeat it, to take part in the shuffles.
template <int kWidth>
struct Row : RowShape<kWidth> {
  long long start;
  bool live;

  __device__ __forceinline__ explicit Row(const RmsArgs& args) : RowShape<kWidth>{args.width} {
    const long long row = (1ll * blockIdx.x * kRmsThreads + threadIdx.x) >> args.lane_bits;
    live = row < args.rows;
    start = min(row, args.rows - 1) * this->width();
  }
};

template <class Memory, int kWidth>
__device__ __forceinline__ void forward(const RmsArgs& args) {
  const Row<kWidth> row(args);
  const auto x = [&](int column) { return Memory::load(args.x, row.start + column); };
  const float scale = row.inverse_rms(x, args.eps);
  if (!row.live) return;
  row.for_each([&](int column) {
    const Values values = x(column);
    Memory::store(args.out, row.start + column,
                  Values::of([&](int i) { return values.at[i] * scale; }));
  });
}

template <class Memory, int kWidth>
__device__ __forceinline__ void backward(const RmsArgs& args) {
  const Row<kWidth> row(args);
  const auto x = [&](int column) { return Memory::load(args.x, row.start + column); };
  const auto gradient = [&](int column) { return Memory::load(args.gradient, row.start + column); };
  const float scale = row.inverse_rms(x, args.eps);
  const float along = row.mean([&](int column) {
    const Values values = x(column), g = gradient(column);
    return Values::of([&](int i) { return g.at[i] * (values.at[i] * scale); });
  });
  if (!row.live) return;
  row.for_each([&](int column) {
    const Values values = x(column), g = gradient(column);
    Memory::store(args.out, row.start + column, Values::of([&](int i) {
                    return (g.at[i] - values.at[i] * scale * along) * scale;
                  }));
  });
}

// Programmatic dependent launch, as in the SGLang kernels before and after this one: a launch is
// set up while the previous kernel runs, and then waits for its results.
__device__ __forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" : : : "memory");
#endif
}

__device__ __forceinline__ void let_next_kernel_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" : : : "memory");
#endif
}

template <class Memory>
__device__ __forceinline__ void forward_with_rope(const RmsRopeArgs& args) {
  const unsigned row = blockIdx.x * (kRmsThreads / kWarpSize) + threadIdx.x / kWarpSize;
  const unsigned token = row / args.heads, head_start = row % args.heads * kHeadWidth;
  const int front = threadIdx.x % kWarpSize * kUnitValues, back = front + kRmsChunk;
  const int rope_column = back - (kHeadWidth - kRopeWidth);
  if (token >= args.tokens) return;
  wait_for_previous_kernel();

  const unsigned long long position = args.has_64_bit_positions
                                          ? static_cast<const long long*>(args.positions)[token]
                                          : static_cast<const int*>(args.positions)[token];
  const long long start = token * args.x_token_stride + head_start;
  const Values x_front = Memory::load(args.x, start + front, true);
  const Values x_back = Memory::load(args.x, start + back, true);
  Values turn = Values::of([](int) { return __uint_as_float(~0u); });  // NaN outside the table
  if (rope_column >= 0 && position < args.table_rows) {
    turn = Memory32::load(args.rotations, position * kRopeWidth + rope_column, true);
  }

  const float scale = RowShape<kHeadWidth>{}.inverse_rms(
      [&](int column) { return column == front ? x_front : x_back; }, args.eps);
  let_next_kernel_launch();
  const long long out_start = token * args.out_token_stride + head_start;
  Memory::store(args.out, out_start + front,
                Values::of([&](int i) { return x_front.at[i] * scale; }));
  Values tail = Values::of([&](int i) { return x_back.at[i] * scale; });
  if (rope_column >= 0) {
    // RoPE takes the rounded norm, and contracts as torch's complex product does.
#pragma unroll
    for (int i = 0; i < kUnitValues; i += 2) {
      const float real = Memory::round(tail.at[i]), imaginary = Memory::round(tail.at[i + 1]);
      tail.at[i] = fmaf(real, turn.at[i], -(imaginary * turn.at[i + 1]));
      tail.at[i + 1] = fmaf(real, turn.at[i + 1], imaginary * turn.at[i]);
    }
  }
  Memory::store(args.out, out_start + back, tail);
}

#define RMS_KERNEL(name, Args, ...)                                                      \
  extern "C" __global__ __launch_bounds__(kRmsThreads) void dsv4_rms_##name(Args args) { \
    __VA_ARGS__(args);                                                                   \
  }

#define RMS_KERNELS(dtype, Memory)                                         \
  RMS_KERNEL(forward_head_##dtype, RmsArgs, forward<Memory, kHeadWidth>)   \
  RMS_KERNEL(forward_any_##dtype, RmsArgs, forward<Memory, 0>)             \
  RMS_KERNEL(backward_head_##dtype, RmsArgs, backward<Memory, kHeadWidth>) \
  RMS_KERNEL(backward_any_##dtype, RmsArgs, backward<Memory, 0>)           \
  RMS_KERNEL(rope_##dtype, RmsRopeArgs, forward_with_rope<Memory>)

RMS_KERNELS(float32, Memory32)
RMS_KERNELS(float16, Memory16<Fp16>)
RMS_KERNELS(bfloat16, Memory16<Bf16>)
