// The description of a matrix product, shared by the kernels that compute one.
#pragma once

#include "common/device.cuh"

namespace pipeline {

// An 8-bit tensor that goes straight from one product to the next has a scale for each row and kBlock columns.
constexpr int kBlock = 128;

enum Feature { kPlain = 0, kWithGelu = 1, kWithResidual = 2, kBlocksIn = 4, kBlocksOut = 8 };

// out = activation(a * b^T * scales + bias) + residual, for each of `matrices`. Scales apply to 8-bit operands.
template <class In_, class Out_, int kFeatures = kPlain, class Real_ = Out_>
struct Product {
  using In = In_;
  using Out = Out_;
  using Real = Real_;
  static constexpr bool kGelu = kFeatures & kWithGelu, kResidual = kFeatures & kWithResidual;
  static constexpr bool kScaled = sizeof(In) == 1, kBlocked = kFeatures & kBlocksIn,
                        kQuantizes = kFeatures & kBlocksOut;

  const In* a;  // [m, k]
  const In* b;  // [n, k]; in 8 bits, k and the rows that are stored are multiples of 16
  Out* out;     // [m, n]
  int64_t m, n, k;
  const Real* bias = nullptr;
  const Out* residual = nullptr;
  bool constant_b = false;
  const float* a_scales = nullptr;  // one for each row of a, or none; [blocks, scale_pitch] if kBlocked
  const float* b_scales = nullptr;
  float* out_scales = nullptr;  // [blocks, scale_pitch], if kQuantizes
  float alpha = 1;
  int64_t matrices = 1;
  bool stacked_a = false, stacked_b = false;  // or else one matrix serves all

  int64_t b_rows() const { return kScaled ? round_up(n, 16) : n; }
  __host__ __device__ int64_t scale_pitch() const { return round_up(m, 4); }
  __device__ float row_scale(int64_t matrix, int64_t row) const {
    return a_scales && !kBlocked ? a_scales[(stacked_a ? matrix * m : 0) + row] : 1.f;
  }
  __device__ float column_scale(int64_t matrix, int64_t column) const {
    return b_scales ? b_scales[(stacked_b ? matrix * n : 0) + column] : 1.f;
  }
  __device__ static float finish(float sum, float scale, float bias, float residual) {
    float value = fmaf(sum, scale, bias);
    if constexpr (kGelu) value = gelu<Real>(value);
    return kResidual ? value + residual : value;
  }
};

}  // namespace pipeline
