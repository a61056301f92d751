// The description of a matrix product, shared by the kernels that compute one.
#pragma once

#include "common/device.cuh"

namespace pipeline {

// out = activation(a * b^T * scales + bias) + residual, for each of `matrices`. Scales apply to 8-bit operands.
template <class In_, class Out_, bool kGelu_ = false, bool kResidual_ = false>
struct Product {
  using In = In_;
  using Out = Out_;
  static constexpr bool kGelu = kGelu_, kResidual = kResidual_, kScaled = sizeof(In) == 1;

  const In* a;  // [m, k]
  const In* b;  // [n, k]
  Out* out;     // [m, n]
  int64_t m, n, k;
  const Out* bias = nullptr;
  const Out* residual = nullptr;
  bool constant_b = false;
  int64_t matrices = 1;
  bool stacked_a = false, stacked_b = false;  // or else one matrix serves all
  float alpha = 1;
  const float* a_scales = nullptr;  // one for each row of a, or none
  const float* b_scales = nullptr;

  __device__ float row_scale(int64_t matrix, int64_t row) const {
    return a_scales ? a_scales[(stacked_a ? matrix * m : 0) + row] : 1.f;
  }
  __device__ float column_scale(int64_t matrix, int64_t column) const {
    return b_scales ? alpha * b_scales[(stacked_b ? matrix * n : 0) + column] : alpha;
  }
  __device__ static float finish(float sum, float scale, float bias, float residual) {
    float value = fmaf(sum, scale, bias);
    if constexpr (kGelu) value = gelu<Out>(value);
    return kResidual ? value + residual : value;
  }
};

}  // namespace pipeline
