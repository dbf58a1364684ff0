// The norm of the residual stream, as kernels receive it.
#pragma once

constexpr int kNormMaxThreads = 512;

// sum = x + residual, in FP32; normed = sum / rms(sum) * (1 + weight), rounded once.
struct FusedAddRmsNorm {
  const float* residual;  // null before the first layer
  const void* weight;
  float* sum;
  float eps;
};
