// The description of a GEMM and of its tactics, which all the GEMM kernels share.
#pragma once

#include "norm/moments.cuh"

namespace pipeline {

// An 8-bit tensor that goes straight from one GEMM to the next has a scale for each row and kBlock columns.
constexpr int kBlock = 128;

// kNormalizedIn says that `a` comes from a LayerNorm, which turns a row with an infinity into NaN.
// The last three are for a LayerNorm that is folded into the GEMMs around it, as norm/moments.cuh describes. With
// kFoldedIn, `a` is the norm's input, and the rows of `b` have a mean of 0, so only a factor for each row is left to
// apply. With kFoldedResidual, the residual is the norm's input.
enum Feature {
  kPlain = 0,
  kWithGelu = 1,
  kWithResidual = 2,
  kBlockScaledIn = 4,
  kBlockScaledOut = 8,
  kNormalizedIn = 16,
  kFoldedIn = 32,
  kFoldedResidual = 64,
  kWritesMoments = 128
};

// The largest K of an int8 GEMM that cannot overflow an int32 accumulator, as a multiple of 256.
constexpr int64_t kMaxInt8K = INT32_MAX / (128 * 128) / 256 * 256;

// out = activation(a * b^T * scales + bias) + residual, for each of `matrices`. Scales apply to 8-bit operands.
// A generated `Epilogue` takes the place of the addition: it gets the activation's result and the residual.
template <class In_, class Out_, int kFeatures = kPlain, class Real_ = Out_, class Epilogue = void,
          int kFoldedChannels_ = 0>
struct GemmProblem {
  using In = In_;
  using Out = Out_;
  using Real = Real_;
  using Residual = Out;
  static constexpr bool kGelu = kFeatures & kWithGelu, kResidual = kFeatures & kWithResidual;
  static constexpr bool kGenerated = !std::is_void_v<Epilogue>;
  static constexpr bool kImplicit = false;  // a derived problem sets this if it lays out and loads `a` and `b` itself
  static constexpr int kBoxBytes = 128;     // it may then load the 128 bytes of a step of `a` in narrower boxes
  static constexpr int kFoldedChannels = kFoldedChannels_;
  static constexpr bool kFoldsIn = kFeatures & kFoldedIn, kFoldsResidual = kFeatures & kFoldedResidual,
                        kHasMoments = kFeatures & kWritesMoments;
  static constexpr bool kScaled = sizeof(In) == 1, kBlockScaled = kFeatures & kBlockScaledIn,
                        kQuantizes = kFeatures & kBlockScaledOut;

  const In* a;  // [m, k]
  const In* b;  // [n, k]; in 8 bits, k and the rows that are stored are multiples of 16
  Out* out;     // [m, n]
  int64_t m, n, k;
  const Real* bias = nullptr;
  const Out* residual = nullptr;
  bool constant_b = false;
  const float* a_scales = nullptr;  // one for each row of a, or none; [blocks, scale_pitch] if kBlockScaled
  const float* b_scales = nullptr;
  float* out_scales = nullptr;  // [blocks, scale_pitch], if kQuantizes
  float alpha = 1;
  int64_t matrices = 1;
  bool stacked_a = false, stacked_b = false;  // or else one matrix serves all
  FoldedNorm<Real> norm;
  Moments* out_moments = nullptr;  // [m, n / kSlotColumns], if kHasMoments

  int64_t steps() const { return ceil_div(k * sizeof(In), 128); }
  int64_t b_rows() const { return kScaled ? round_up(n, 16) : n; }
  __host__ __device__ int64_t scale_pitch() const { return round_up(m, 4); }
  __device__ float row_scale(int64_t matrix, int64_t row) const {
    return a_scales && !kBlockScaled ? a_scales[(stacked_a ? matrix * m : 0) + row] : 1.f;
  }
  __device__ float column_scale(int64_t matrix, int64_t column) const {
    return b_scales ? b_scales[(stacked_b ? matrix * n : 0) + column] : 1.f;
  }
  __device__ static float epilogue(float acc, float scale, float bias, float residual) {
    return finish<bool(kFeatures & kNormalizedIn)>(fmaf(acc, scale, bias), residual);
  }
  // This is the part of the epilogue after the bias.
  template <bool kFinite = false>
  __device__ static float finish(float value, float residual) {
    if constexpr (kGelu) value = gelu<Real, kFinite>(value);
    if constexpr (kGenerated) return Epilogue::apply(value, residual);
    return kResidual ? value + residual : value;
  }
};

// How to run a GEMM. By default, heuristics choose the kernel and its tile.
struct GemmTactic {
  bool cublaslt = false;
  int candidate = 0;  // among cuBLASLt's suggestions
  int tile = -1;      // among those of the sm90 kernel
  std::string (*tile_name)() = nullptr;

  bool is_default() const { return !cublaslt && tile < 0; }
  std::string name() const {
    if (tile_name) return tile_name();
    return candidate ? "cublaslt_" + std::to_string(candidate) : "cublaslt";
  }
};
constexpr GemmTactic kCublasLt{/*cublaslt=*/true};

}  // namespace pipeline
