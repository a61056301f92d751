// Row-major GEMMs through cuBLASLt, on every architecture.
#pragma once

#include <cublasLt.h>

#include <map>
#include <mutex>

#include "common/plugin.cuh"

namespace pipeline {

inline void check(cublasStatus_t status) { require(status == CUBLAS_STATUS_SUCCESS, cublasLtGetStatusString(status)); }

template <class T>
constexpr cudaDataType kBlasType = std::is_same_v<T, float>           ? CUDA_R_32F
                                   : std::is_same_v<T, __half>        ? CUDA_R_16F
                                   : std::is_same_v<T, __nv_bfloat16> ? CUDA_R_16BF
                                   : std::is_same_v<T, int8_t>        ? CUDA_R_8I
                                   : sizeof(T) == 1                   ? CUDA_R_8F_E4M3
                                                                      : CUDA_R_32I;

// out [m, n] = alpha * op(a) * op(b) + bias + residual, for each of `matrices`.
template <class In, class Out = In>
struct BlasGemm {
  const In* a;
  const In* b;
  Out* out;
  int64_t m, n, k;
  bool transpose_a = false, transpose_b = false;
  const Out* bias = nullptr;
  const Out* residual = nullptr;
  float alpha = 1;
  int64_t matrices = 1, a_stride = 0, b_stride = 0;
  int candidate = 0;  // which of cuBLASLt's suggestions to run
  int64_t pitch = 0;  // of the stored rows of a and b, if they are longer than the GEMM reads
};

class Blas {
 public:
  static constexpr size_t kWorkspace = 32 << 20;
  static constexpr int kCandidates = 8;

  // Each device has one handle, which is kept: cublasLtDestroy synchronises the device, and so would invalidate any
  // stream capture in the process.
  Blas() {
    static std::mutex mutex;
    static std::map<int, cublasLtHandle_t> handles;
    int device;
    check(cudaGetDevice(&device));
    const std::lock_guard lock(mutex);
    if (!handles.count(device)) check(cublasLtCreate(&handle_)), handles[device] = handle_;
    handle_ = handles[device];
  }

  // cuBLASLt is column-major, so this computes out^T = op(b)^T * op(a)^T. `workspace` is kWorkspace bytes, or null.
  template <class In, class Out>
  void run(const BlasGemm<In, Out>& p, bool tf32, void* workspace, cudaStream_t stream) const {
    const size_t workspace_bytes = workspace ? kWorkspace : 0;
    constexpr bool kIntegers = std::is_same_v<In, int8_t>;
    const auto compute = kIntegers                 ? CUBLAS_COMPUTE_32I
                         : tf32 && sizeof(In) == 4 ? CUBLAS_COMPUTE_32F_FAST_TF32
                                                   : CUBLAS_COMPUTE_32F;
    cublasLtMatmulDescOpaque_t operation;
    check(cublasLtMatmulDescInit(&operation, compute, kIntegers ? CUDA_R_32I : CUDA_R_32F));
    const auto set = [&](cublasLtMatmulDescAttributes_t attribute, auto value) {
      check(cublasLtMatmulDescSetAttribute(&operation, attribute, &value, sizeof value));
    };
    set(CUBLASLT_MATMUL_DESC_TRANSA, p.transpose_b ? CUBLAS_OP_T : CUBLAS_OP_N);
    set(CUBLASLT_MATMUL_DESC_TRANSB, p.transpose_a ? CUBLAS_OP_T : CUBLAS_OP_N);
    set(CUBLASLT_MATMUL_DESC_EPILOGUE, p.bias ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT);
    if (p.bias) set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, p.bias);
    // CUBLASLT_MATMUL_DESC_FAST_ACCUM stays off, so that partial results of fp8 values are promoted to float32.

    cublasLtMatrixLayoutOpaque_t a, b, out;
    describe<In>(a, p.m, p.k, p.transpose_a, p.matrices, p.a_stride, p.pitch);
    describe<In>(b, p.k, p.n, p.transpose_b, p.matrices, p.b_stride, p.pitch);
    describe<Out>(out, p.m, p.n, false, p.matrices, p.m * p.n);

    cublasLtMatmulPreferenceOpaque_t preference;
    check(cublasLtMatmulPreferenceInit(&preference));
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
      check(cublasLtMatmulPreferenceSetAttribute(&preference, attribute, &value, sizeof value));
    };
    const auto alignment = [](auto... pointers) {
      const uintptr_t bits = (256 | ... | reinterpret_cast<uintptr_t>(pointers));
      return uint32_t(bits & -bits);
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t(workspace_bytes));
    // The partial results of split-K stay in the compute type.
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t(CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment(p.b));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment(p.a));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment(p.out, p.residual, p.bias));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment(p.out, p.residual, p.bias));
    cublasLtMatmulHeuristicResult_t best[kCandidates];
    int found = 0;
    check(cublasLtMatmulAlgoGetHeuristic(handle_, &operation, &b, &a, &out, &out, &preference,
                                         std::min(p.candidate + 1, kCandidates), best, &found));
    require(found > 0, "cuBLASLt has no kernel for this GEMM");

    using Scale = std::conditional_t<kIntegers, int32_t, float>;
    const Scale alpha = p.alpha, beta = p.residual ? 1 : 0;
    check(cublasLtMatmul(handle_, &operation, &alpha, p.b, &b, p.a, &a, &beta, p.residual ? p.residual : p.out, &out,
                         p.out, &out, &best[found - 1].algo, workspace, workspace_bytes, stream));
  }

 private:
  template <class T>
  static void describe(cublasLtMatrixLayoutOpaque_t& layout, int64_t rows, int64_t columns, bool transposed,
                       int64_t matrices, int64_t stride, int64_t pitch = 0) {
    if (transposed) std::swap(rows, columns);
    require(matrices <= INT32_MAX, "too many matrices for cuBLASLt");
    const int32_t count = matrices;
    check(cublasLtMatrixLayoutInit(&layout, kBlasType<T>, columns, rows, pitch ? pitch : columns));
    check(cublasLtMatrixLayoutSetAttribute(&layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &count, sizeof count));
    check(
        cublasLtMatrixLayoutSetAttribute(&layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, &stride, sizeof stride));
  }

  cublasLtHandle_t handle_;
};

}  // namespace pipeline

// The state of every plugin that uses cuBLASLt is its handle.
std::shared_ptr<void> create() { return std::make_shared<Blas>(); }
