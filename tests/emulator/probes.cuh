// Small kernels for the emulator's own tests. Most have a fault, which `is_faulty` switches on.
#include "common/ptx.cuh"

struct ProbeArgs {
  const unsigned* in;
  unsigned* out;
  int is_faulty;
};

#define PROBE(name) extern "C" __global__ void name(ProbeArgs args)

PROBE(reverse) {
  __shared__ unsigned words[128];
  words[threadIdx.x] = args.in[threadIdx.x];
  if (!args.is_faulty) __syncthreads();
  args.out[threadIdx.x] = words[127 - threadIdx.x];
}

// Right on a card whose lanes run in step, which Volta's do not.
PROBE(reverse_in_a_warp) {
  __shared__ unsigned words[128];
  words[threadIdx.x] = args.in[127 - (threadIdx.x ^ 31)];
  if (!args.is_faulty) __syncwarp();
  args.out[threadIdx.x] = words[threadIdx.x ^ 31];
}

PROBE(read_unwritten) {
  extern __shared__ unsigned words[];
  args.out[threadIdx.x] = words[threadIdx.x];
}

PROBE(take_turns) { args.out[threadIdx.x + 64 * blockIdx.x] = atomicAdd(args.out + 128, 1); }

PROBE(leave_early) {
  if (args.is_faulty && threadIdx.x == 77) return;
  __syncthreads();
}

PROBE(part_ways) {
  if (args.is_faulty && threadIdx.x < 32) {
    __syncthreads();
  } else {
    __syncthreads();
  }
}

PROBE(miss_a_shuffle) {
  if (!args.is_faulty || threadIdx.x != 77) __shfl_xor_sync(kAllLanes, 0, 1);
  __syncthreads();
}

PROBE(load_past_the_end) {
  args.out[threadIdx.x] = load_streaming(args.in + threadIdx.x + args.is_faulty);
}

PROBE(load_misaligned) { load_streaming(reinterpret_cast<const uint4*>(args.in + args.is_faulty)); }

PROBE(store_past_shared_memory) {
  extern __shared__ unsigned words[];
  words[threadIdx.x + args.is_faulty] = 0;
}

// Only AddressSanitizer sees this one.
PROBE(index_past_the_end) { args.out[threadIdx.x] = args.in[threadIdx.x + args.is_faulty]; }
