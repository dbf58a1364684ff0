// The stream's norm as an argument, which some kernels may do without.
#pragma once

#include <tuple>

#include "bindings/support/tensor.h"
#include "sm70/linear.h"

// Residual, weight, epsilon, and the output for the sum.
using NormCapsules = std::tuple<std::optional<py::capsule>, py::capsule, float, py::capsule>;

// One for each group of a token of `x`, in whole warps.
inline int norm_threads(const Tensor& x) {
  if (x.size(1) % kGroupSize || x.size(1) > kNormMaxThreads * kGroupSize) {
    x.refuse("be a multiple of 16 wide, up to " + std::to_string(kNormMaxThreads * kGroupSize));
  }
  return ceil_div(x.size(1) / kGroupSize, kWarpSize) * kWarpSize;
}

class Norm {
 public:
  Norm(const std::optional<NormCapsules>& capsules, const Tensor& x) {
    if (!capsules) return;
    const auto& [residual, weight, eps, sum] = *capsules;
    if (residual) residual_ = Tensor(*residual, "residual", kFloat32, {x.size(0), x.size(1)});
    weight_ = Tensor(weight, "norm weight", kFloat16, {x.size(1)});
    sum_ = Tensor(sum, "sum", kFloat32, {x.size(0), x.size(1)});
    eps_ = eps;
    if (residual_ && residual_->data() == sum_->data()) sum_->refuse("not be the residual");
  }

  explicit operator bool() const { return weight_.has_value(); }

  void require_room_in_gemv(const Tensor& x, bool is_invariant) const {
    if (*this && (is_invariant || x.size(0) > 1 || norm_threads(x) > kGemvMaxThreads)) {
      x.refuse("be one token of up to " + std::to_string(kGemvMaxThreads * kGroupSize) +
               " values on the FP32 cores, to be normed on the way");
    }
  }

  FusedAddRmsNorm fields() const {
    if (!*this) return {};
    return {static_cast<const float*>(residual_ ? residual_->data() : nullptr), weight_->data(),
            static_cast<float*>(sum_->data()), eps_};
  }

  // `others`, followed by this norm's tensors.
  std::vector<const Tensor*> with(std::vector<const Tensor*> others) const {
    for (const std::optional<Tensor>* own : {&residual_, &weight_, &sum_}) {
      if (*own) others.push_back(&**own);
    }
    return others;
  }

 private:
  std::optional<Tensor> residual_, weight_, sum_;
  float eps_ = 0.0f;
};
