// Runs a GemmProblem on what this GPU has: the kernels in sm90.cuh and sm90_few_rows.cuh, or cuBLASLt, which runs
// everywhere. An 8-bit GEMM whose K is too large for the sm90 kernel's accumulators always goes to cuBLASLt.
#pragma once

#include "common/tactics.cuh"
#include "elementwise/in_place.cuh"
#include "gemm/cublaslt.cuh"
#include "gemm/problem.cuh"
#include "gemm/quantize.cuh"
#include "norm/layer_norm.cuh"
#if PIPELINE_HOPPER
#include "gemm/sm90.cuh"
#include "gemm/sm90_few_rows.cuh"
#endif

namespace pipeline {

// Whether the sm90 kernel can run a GEMM of this shape, and the tactic lets it.
template <class P>
bool uses_sm90(const P& p, const GemmTactic& tactic = {}) {
#if PIPELINE_HOPPER
  if (!tactic.cublaslt) return sm90::fits(p);
#endif
  return false;
}

// Returns a tactic for each tile of the sm90 kernel, or none if that kernel cannot run the GEMM.
template <class P>
std::vector<GemmTactic> tile_tactics(const P& p) {
#if PIPELINE_HOPPER
  if (uses_sm90(p)) return sm90::Tiles<P>::tactics();
#endif
  return {};
}

template <class P>
std::vector<GemmTactic> gemm_tactics(const P& p) {
  auto all = tile_tactics(p);
  all.insert(all.begin(), kCublasLt);
  return all;
}

// cuBLASLt leaves an 8-bit GEMM as 32-bit accumulators. They go through the workspace in pieces that stay in L2.
template <class P>
using AccumulatorOf = std::conditional_t<std::is_same_v<typename P::In, int8_t>, int32_t, float>;

// An int8 GEMM whose accumulators could overflow is split along K. Each slice has its own accumulators.
template <class P>
int64_t slice_depth(const P& p) {
  return std::is_same_v<typename P::In, int8_t> ? kMaxInt8K : std::max<int64_t>(p.k, 1);
}

template <class P>
int64_t accumulator_rows(const P& p, const GemmTactic& tactic) {
  const int64_t bytes = uses_sm90(p, tactic) ? 1 << 20 : 16 << 20;
  return std::min(p.matrices * p.m, round_up(ceil_div(bytes, 4 * p.b_rows()), 16));
}

// Pointers are not known when the workspace is sized. A misaligned one sends the launch to cuBLASLt, which then has
// little to work in.
template <class P>
size_t gemm_workspace(const P& p, const GemmTactic& tactic) {
  const int64_t acc = P::kScaled ? ceil_div(p.k, slice_depth(p)) * accumulator_rows(p, tactic) * p.b_rows() : 0;
  return (uses_sm90(p, tactic) ? 0 : Blas::kWorkspace) + 4 * acc + (P::kFoldsIn ? p.m * p.k * sizeof(*p.a) : 0);
}

template <class P>
__global__ void __launch_bounds__(256)
    epilogue_kernel(const __grid_constant__ P p, const AccumulatorOf<P>* acc, int slices, int64_t first_row,
                    int64_t count, Div64 pitch, Div64 m) {
  wait_for_inputs();
  const int64_t index = (blockIdx.x * int64_t(256) + threadIdx.x) * 4;
  if (index >= count) return;
  const auto [offset, first] = pitch.divide(index);
  const auto [matrix, row] = m.divide(first_row + offset);
  auto values = load_floats<4>(acc + index);
  for (int slice = 1; slice < slices; ++slice) {
    const auto more = load_floats<4>(acc + slice * count + index);
#pragma unroll
    for (int e = 0; e < 4; ++e) values[e] += more[e];
  }
  const float row_scale = p.alpha * p.row_scale(matrix, row);
#pragma unroll
  for (int e = 0; e < 4; ++e) {
    const int64_t n = first + e, at = (first_row + offset) * p.n + n;
    if (n >= p.n) break;
    const float value = P::epilogue(values[e], row_scale * p.column_scale(matrix, n), p.bias ? float(p.bias[n]) : 0.f,
                                    P::kResidual ? float(p.residual[at]) : 0.f);
    p.out[at] = convert<typename P::Out>(Vec<float, 1>{value})[0];
  }
}

template <class P>
void gemm_with_blas(const P& p, const GemmTactic& tactic, const Blas& blas, void* workspace, cudaStream_t stream,
                    bool tf32 = false) {
  using In = typename P::In;
  const bool fallback = uses_sm90(p, tactic);  // then the workspace has no room for cuBLASLt's own
  void* blas_workspace = fallback ? nullptr : workspace;
  void* own_workspace = static_cast<char*>(workspace) + (fallback ? 0 : Blas::kWorkspace);
  if constexpr (P::kBlockScaled || P::kQuantizes) {
    require(false, "scales by block need the Hopper kernel");
  } else if constexpr (P::kScaled) {
    auto* acc = static_cast<AccumulatorOf<P>*>(own_workspace);
    const int64_t room = accumulator_rows(p, tactic), pitch = p.b_rows(), together = std::max<int64_t>(room / p.m, 1);
    const int64_t a_stride = p.stacked_a * p.m * p.k, b_stride = p.stacked_b * pitch * p.k;
    for (int64_t matrix = 0; matrix < p.matrices; matrix += together) {
      for (int64_t row = 0; row < p.m; row += room) {
        BlasGemm<In, AccumulatorOf<P>> piece{p.a + matrix * a_stride + row * p.k, p.b + matrix * b_stride, acc};
        piece.m = std::min(room, p.m - row), piece.n = pitch, piece.pitch = p.k, piece.transpose_b = true;
        piece.matrices = std::min(together, p.matrices - matrix), piece.a_stride = a_stride, piece.b_stride = b_stride;
        const int64_t count = piece.matrices * piece.m * pitch, depth = slice_depth(p);
        const int slices = ceil_div(p.k, depth);
        for (int slice = 0; slice < slices; ++slice, piece.a += depth, piece.b += depth, piece.out += count) {
          piece.k = std::min(depth, p.k - slice * depth);
          blas.run(piece, false, blas_workspace, stream);
        }
        enqueue(epilogue_kernel<P>, {ceil_div(count, 1024), 256}, stream, p, acc, slices, matrix * p.m + row, count,
                Div64(pitch), Div64(p.m));
      }
    }
  } else {
    constexpr bool kSecondPass = P::kGelu || P::kGenerated;  // cuBLASLt's own GELU is the tanh form
    BlasGemm<In> plain{p.a, p.b, p.out, p.m, p.n, p.k, false, true, p.bias, kSecondPass ? nullptr : p.residual};
    if constexpr (P::kFoldsIn) {
      In* rows = static_cast<In*>(own_workspace);
      standardize<P::kFoldedChannels>(p.norm, p.a, rows, p.m, stream), plain.a = rows;
    } else if constexpr (P::kFoldsResidual) {
      static_assert(!kSecondPass);
      standardize<P::kFoldedChannels>(p.norm, p.residual, p.out, p.m, stream), plain.residual = p.out;
    }
    blas.run(plain, tf32, blas_workspace, stream);
    if constexpr (kSecondPass) finish_in_place<P>(p.out, p.residual, p.m * p.n, stream);
    if constexpr (P::kHasMoments) find_moments(p.out, p.out_moments, p.m * p.n, stream);
  }
}

template <class P>
void gemm(const P& p, const GemmTactic& tactic, const Blas& blas, void* workspace, cudaStream_t stream,
          bool tf32 = false) {
#if PIPELINE_HOPPER
  if (uses_sm90(p, tactic) && aligned(16, p.a, p.b, p.out, p.residual)) {
    return sm90::Tiles<P>::launch(p, tactic, stream);
  }
#endif
  gemm_with_blas(p, tactic, blas, workspace, stream, tf32);
}

// Makes a GEMM's `a` and its scales: from a LayerNorm, or from rows of `depth` values. Unless they are to be quantised,
// those rows are `a` already.
template <class P, class Source>
void prepare_rows(const Source& source, int64_t depth, const P& p, cudaStream_t stream) {
  auto* a = const_cast<typename P::In*>(p.a);
  auto* scales = const_cast<float*>(p.a_scales);
  if constexpr (!std::is_pointer_v<Source>) {
    source.run(a, scales, stream);
  } else if constexpr (P::kScaled) {
    quantize_rows(Unquantized<typename P::Real>{source, 1, p.m, depth}, a, scales, p.m, p.k, stream);
  }
}

// Runs `prepare_rows` and then a GEMM with constant weights, in one launch if the rows are few.
template <class P, class Source>
void prepare_and_gemm(const Source& source, int64_t depth, const P& p, const GemmTactic& tactic, const Blas& blas,
                      void* workspace, cudaStream_t stream, bool tf32 = false) {
#if PIPELINE_HOPPER
  if (tactic.is_default() && depth == p.k && few_rows::run(source, p, stream)) return;
#endif
  prepare_rows(source, depth, p, stream);
  gemm(p, tactic, blas, workspace, stream, tf32);
}

}  // namespace pipeline
