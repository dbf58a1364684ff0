// Named wrappers for the PTX that C++ cannot express. All of it exists on sm_70.
#pragma once

constexpr unsigned kAllLanes = 0xffffffffu;

// Weights are read once, so they bypass L1 and leave it to the activations.
__device__ __forceinline__ uint4 load_streaming(const uint4* address) {
  uint4 value;
  asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(address));
  return value;
}

__device__ __forceinline__ uint2 load_streaming(const uint2* address) {
  uint2 value;
  asm volatile("ld.global.nc.L1::no_allocate.v2.u32 {%0, %1}, [%2];"
               : "=r"(value.x), "=r"(value.y)
               : "l"(address));
  return value;
}

__device__ __forceinline__ unsigned load_streaming(const unsigned* address) {
  unsigned value;
  asm volatile("ld.global.nc.L1::no_allocate.u32 %0, [%1];" : "=r"(value) : "l"(address));
  return value;
}

__device__ __forceinline__ float load_streaming(const float* address) {
  return __uint_as_float(load_streaming(reinterpret_cast<const unsigned*>(address)));
}

// ptxas moves a read-only load down to its first use, even past a barrier. These stay above the
// next start_early_loads().
__device__ __forceinline__ uint4 load_early(const uint4* address) {
  uint4 value;
  asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(address));
  return value;
}

__device__ __forceinline__ unsigned load_early(const unsigned* address) {
  unsigned value;
  asm volatile("ld.global.u32 %0, [%1];" : "=r"(value) : "l"(address));
  return value;
}

__device__ __forceinline__ unsigned short load_early(const unsigned short* address) {
  unsigned short value;
  asm volatile("ld.global.u16 %0, [%1];" : "=h"(value) : "l"(address));
  return value;
}

__device__ __forceinline__ uint4 stream_early(const uint4* address) {
  uint4 value;
  asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(address));
  return value;
}

__device__ __forceinline__ uint2 stream_early(const uint2* address) {
  uint2 value;
  asm volatile("ld.global.L1::no_allocate.v2.u32 {%0, %1}, [%2];"
               : "=r"(value.x), "=r"(value.y)
               : "l"(address));
  return value;
}

__device__ __forceinline__ unsigned stream_early(const unsigned* address) {
  unsigned value;
  asm volatile("ld.global.L1::no_allocate.u32 %0, [%1];" : "=r"(value) : "l"(address));
  return value;
}

__device__ __forceinline__ float stream_early(const float* address) {
  return __uint_as_float(stream_early(reinterpret_cast<const unsigned*>(address)));
}

// A word's lower or upper two bytes, each widened to 16 bits.
__device__ __forceinline__ unsigned sign_extended_bytes(unsigned word, bool upper) {
  asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "r"(upper ? 0xb3a2 : 0x9180));
  return word;
}

// (bits & mask) | others. With two constants, the compiler would take two instructions.
__device__ __forceinline__ unsigned masked_or(unsigned bits, unsigned mask, unsigned others) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "r"(mask), "r"(others));
  return bits;
}

// The compiler would compute this anew in each turn of a loop, to save one register.
__device__ __forceinline__ unsigned kept(unsigned value) {
  asm volatile("" : "+r"(value));
  return value;
}

// ptxas moves a load down to its use, to save registers. But arithmetic that takes in a word of
// shared memory stays behind the loads before that read. So work on values that pass through use()
// overlaps with those loads.
class AfterLoads {
 public:
  __device__ __forceinline__ AfterLoads(int any_size, const volatile void* any_shared_word) {
    __syncwarp();
    zero_ = *static_cast<const volatile unsigned*>(any_shared_word) & unsigned(any_size) >> 31;
  }
  // For a block that has dynamic shared memory.
  __device__ __forceinline__ explicit AfterLoads(int any_size) {
    extern __shared__ volatile unsigned any_word[];
    *this = AfterLoads(any_size, any_word);
  }
  __device__ __forceinline__ void use(unsigned& word) const { word |= zero_; }
  __device__ __forceinline__ void use(uint4& unit) const {
    use(unit.x), use(unit.y), use(unit.z), use(unit.w);
  }

 private:
  unsigned zero_;
};

// Always true. Behind a branch on it, ptxas waits for no load before it has started them all.
__device__ __forceinline__ bool start_early_loads() { return __syncthreads_and(true); }

// Volatile accesses are relaxed at system scope: they pass L1, and another GPU sees them. PTX
// makes each element of a vector indivisible, so these have two of 8 bytes.
__device__ __forceinline__ uint4 load_volatile(const void* address) {
  unsigned long long low, high;
  asm volatile("ld.volatile.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(low), "=l"(high)
               : "l"(address)
               : "memory");
  return {unsigned(low), unsigned(low >> 32), unsigned(high), unsigned(high >> 32)};
}

__device__ __forceinline__ void store_volatile(void* address, const uint4& value) {
  asm volatile("st.volatile.global.v2.u64 [%0], {%1, %2};"
               :
               : "l"(address), "l"(1ull * value.y << 32 | value.x),
                 "l"(1ull * value.w << 32 | value.z)
               : "memory");
}

__device__ __forceinline__ unsigned long long nanoseconds() {
  unsigned long long now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// The three approximate instructions that Triton emits for rsqrt, exp2 and `/`. Matching a Triton
// kernel bit for bit takes exactly these.
__device__ __forceinline__ float rsqrt_approx(float value) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

__device__ __forceinline__ float exp2_approx(float value) {
  asm("ex2.approx.f32 %0, %0;" : "+f"(value));
  return value;
}

__device__ __forceinline__ float divide_full(float dividend, float divisor) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(dividend) : "f"(divisor));
  return dividend;
}

// One instruction, where keeping subnormal results takes four.
__device__ __forceinline__ float exp2_flushing(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}
