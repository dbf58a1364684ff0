// The causal convolution and its SiLU, for two neighbouring channels of one sequence.
#pragma once

#include "common/activations.cuh"
#include "sm70/gdn/sequence.cuh"

// From a token's input and the three before it, the oldest first.
__device__ __forceinline__ float2 convolve_pair(const uint4& taps, const unsigned* inputs) {
  float2 sum = {};
#pragma unroll
  for (int tap = 0; tap < kGdnTaps; ++tap) {
    const float2 x = to_floats(inputs[tap]);
    sum = {fmaf(x.x, value_of<Fp16>(taps, tap), sum.x),
           fmaf(x.y, value_of<Fp16>(taps, kGdnTaps + tap), sum.y)};
  }
  return {gate(sum.x, true), gate(sum.y, true)};
}

class ChannelPair {
 public:
  static constexpr int kPast = kGdnTaps - 1;

  __device__ __forceinline__ ChannelPair(const GdnArgs& args, const GdnSequence& sequence,
                                         int channel)
      : args_(args), sequence_(sequence), channel_(channel) {}

  __device__ __forceinline__ void load_taps() { taps_ = load_unit(args_.taps, channel_ / 2); }

  __device__ __forceinline__ void load_history() {
#pragma unroll
    for (int i = 0; i < kPast; ++i)
      past_[i] = sequence_.is_fresh ? 0 : history(sequence_.resumed + i);
  }

  // A negative token is one from the history.
  __device__ __forceinline__ unsigned input(int token) const {
    if (token >= 0) return load_at<unsigned>(args_.qkv, sequence_.first + token, channel_);
    return token == -1 ? past_[2] : token == -2 ? past_[1] : past_[0];
  }

  __device__ __forceinline__ float2 output(const unsigned* inputs) const {
    return convolve_pair(taps_, inputs);
  }

  // After load_history(), and once nobody else needs the old one.
  __device__ __forceinline__ void store_history() const {
    const int oldest = (sequence_.has_drafts ? 1 : sequence_.count) - kPast;
#pragma unroll 1
    for (int token = oldest; token < sequence_.count; ++token)
      history(token - oldest) = input(token);
  }

  // The same, from the history's inputs and then the tokens', which the caller still holds.
  template <int kInputs>
  __device__ __forceinline__ void store_history(const unsigned (&inputs)[kInputs]) const {
    const int oldest = sequence_.has_drafts ? 1 : sequence_.count;
#pragma unroll
    for (int i = 1; i < kInputs; ++i) {
      if (i >= oldest && i < kPast + sequence_.count) history(i - oldest) = inputs[i];
    }
  }

 private:
  __device__ __forceinline__ unsigned& history(int row) const {
    const int channels = 2 * args_.key_heads * kGdnKeySize + args_.heads * args_.value_size;
    return reinterpret_cast<unsigned&>(static_cast<Bits16*>(
        args_.cache
            .histories)[sequence_.slot * args_.cache.history_stride + (row * channels + channel_)]);
  }

  const GdnArgs& args_;
  const GdnSequence& sequence_;
  int channel_;
  uint4 taps_;
  unsigned past_[kPast] = {};
};

// blockIdx.x is a range of channels and a share of the tokens. The first share owns the history.
__device__ __forceinline__ void convolve(const GdnArgs& args) {
  const unsigned pairs = args.key_heads * kGdnKeySize + args.heads * args.value_size / 2;
  const unsigned ranges = (pairs + kConvolutionThreads - 1) / kConvolutionThreads;
  const int pair = blockIdx.x % ranges * kConvolutionThreads + threadIdx.x;
  const int share = blockIdx.x / ranges, shares = gridDim.x / ranges;
  const GdnSequence sequence(args, blockIdx.y);
  if (pair >= pairs || share * kConvolutionTokens >= sequence.count) return;
  ChannelPair channels(args, sequence, 2 * pair);
  channels.load_taps();
  if (share == 0) channels.load_history();

#pragma unroll 1
  for (int start = share * kConvolutionTokens; start < sequence.count;
       start += shares * kConvolutionTokens) {
    unsigned inputs[ChannelPair::kPast + kConvolutionTokens];
#pragma unroll
    for (int i = 0; i < ChannelPair::kPast + kConvolutionTokens; ++i) {
      inputs[i] = channels.input(min(start + i - ChannelPair::kPast, sequence.count - 1));
    }
#pragma unroll
    for (int i = 0; i < kConvolutionTokens; ++i) {
      if (start + i >= sequence.count) break;
      static_cast<float2*>(args.out)[size_t(sequence.first + start + i) * pairs + pair] =
          channels.output(inputs + i);
    }
  }
  if (share == 0) channels.store_history();
}
