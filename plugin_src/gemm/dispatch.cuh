// Runs a Product on whatever this GPU has. Tactic 1 is cuBLASLt, which runs everywhere; those after it are the tiles
// of the Hopper kernel.
#pragma once

#include "common/blas.cuh"
#include "common/layer_norm.cuh"
#include "common/pointwise.cuh"
#include "common/product.cuh"
#include "common/quantize.cuh"
#if PIPELINE_HOPPER
#include "common/few_rows.cuh"
#include "common/hopper_gemm.cuh"
#endif

namespace pipeline {

// How many of the Hopper kernel's tiles can run a product of this shape.
template <class P>
int hopper_tiles(const P& p, int tactic = 0) {
#if PIPELINE_HOPPER
  if (tactic != 1 && hopper::fits(p)) return hopper::Tiles<P>::kCount;
#endif
  return 0;
}

// cuBLASLt leaves an 8-bit product as 32-bit sums. They go through the workspace in pieces that stay in L2.
template <class P>
using SumOf = std::conditional_t<std::is_same_v<typename P::In, int8_t>, int32_t, float>;

template <class P>
int64_t rows_of_sums(const P& p, int tactic) {
  const int64_t bytes = hopper_tiles(p, tactic) ? 1 << 20 : 16 << 20;
  return std::min(p.matrices * p.m, round_up(ceil_div(bytes, 4 * p.b_rows()), 16));
}

// Pointers are not known yet. One that is out of line sends the launch to cuBLASLt, which then has little to work in.
template <class P>
size_t gemm_workspace(const P& p, int tactic) {
  return (hopper_tiles(p, tactic) ? 0 : Blas::kWorkspace) + (P::kScaled ? 4 * rows_of_sums(p, tactic) * p.b_rows() : 0);
}

template <class P>
__global__ void __launch_bounds__(256) rescale_kernel(const __grid_constant__ P p, const SumOf<P>* sums,
                                                      int64_t first_row, int64_t count, Div64 pitch, Div64 m) {
  wait_for_inputs();
  const int64_t index = (blockIdx.x * int64_t(256) + threadIdx.x) * 4;
  if (index >= count) return;
  const auto [offset, first] = pitch.divide(index);
  const auto [matrix, row] = m.divide(first_row + offset);
  const auto values = load<4>(sums + index);
  const float row_scale = p.alpha * p.row_scale(matrix, row);
#pragma unroll
  for (int e = 0; e < 4; ++e) {
    const int64_t n = first + e, at = (first_row + offset) * p.n + n;
    if (n >= p.n) break;
    const float value = P::finish(values[e], row_scale * p.column_scale(matrix, n), p.bias ? float(p.bias[n]) : 0.f,
                                  P::kResidual ? float(p.residual[at]) : 0.f);
    p.out[at] = convert<typename P::Out>(Vec<float, 1>{value})[0];
  }
}

template <class P>
void gemm_with_blas(const P& p, int tactic, const Blas& blas, void* workspace, cudaStream_t stream, bool tf32 = false) {
  using In = typename P::In;
  const bool hopper = hopper_tiles(p, tactic);
  void* blas_workspace = hopper ? nullptr : workspace;
  if constexpr (P::kBlocked || P::kQuantizes) {
    require(false, "scales by block need the Hopper kernel");
  } else if constexpr (P::kScaled) {
    auto* sums = reinterpret_cast<SumOf<P>*>(static_cast<char*>(workspace) + (hopper ? 0 : Blas::kWorkspace));
    const int64_t room = rows_of_sums(p, tactic), pitch = p.b_rows(), together = std::max<int64_t>(room / p.m, 1);
    const int64_t a_stride = p.stacked_a * p.m * p.k, b_stride = p.stacked_b * pitch * p.k;
    for (int64_t matrix = 0; matrix < p.matrices; matrix += together) {
      for (int64_t row = 0; row < p.m; row += room) {
        BlasProduct<In, SumOf<P>> piece{p.a + matrix * a_stride + row * p.k,
                                        p.b + matrix * b_stride,
                                        sums,
                                        std::min(room, p.m - row),
                                        pitch,
                                        p.k,
                                        false,
                                        true};
        piece.matrices = std::min(together, p.matrices - matrix), piece.a_stride = a_stride, piece.b_stride = b_stride;
        blas.run(piece, false, blas_workspace, stream);
        const int64_t count = piece.matrices * piece.m * pitch;
        enqueue(rescale_kernel<P>, {ceil_div(count, 1024), 256}, stream, p, sums, matrix * p.m + row, count,
                Div64(pitch), Div64(p.m));
      }
    }
  } else {
    blas.run(BlasProduct<In>{p.a, p.b, p.out, p.m, p.n, p.k, false, true, p.bias, p.residual}, tf32, blas_workspace,
             stream);
    if constexpr (P::kGelu) {  // cuBLASLt's own is the tanh form
      const Tensor out{p.out, {}, Format::LINEAR, 1, {p.m * p.n}};
      pointwise<In, In, 1>(&out, out, Gelu<In>{}, stream);
    }
  }
}

template <class P>
void gemm(const P& p, int tactic, const Blas& blas, void* workspace, cudaStream_t stream, bool tf32 = false) {
#if PIPELINE_HOPPER
  if (hopper_tiles(p, tactic) && aligned(16, p.a, p.b, p.out, p.residual)) {
    return hopper::Tiles<P>::launch(p, tactic - 2, stream);
  }
#endif
  gemm_with_blas(p, tactic, blas, workspace, stream, tf32);
}

// The same for constant weights, where `a` and its scales are still to be made: from a LayerNorm, or from rows of
// `depth` values. Unless they are to be quantised, those rows are `a` already.
template <class P, class Source>
void prepare_and_gemm(const Source& source, int64_t depth, const P& p, int tactic, const Blas& blas, void* workspace,
                      cudaStream_t stream, bool tf32 = false) {
#if PIPELINE_HOPPER
  if (tactic == 0 && depth == p.k && few_rows::run(source, p, stream)) return;
#endif
  auto* a = const_cast<typename P::In*>(p.a);
  auto* scales = const_cast<float*>(p.a_scales);
  if constexpr (!std::is_pointer_v<Source>) {
    source.run(a, scales, stream);
  } else if constexpr (P::kScaled) {
    quantize_rows(Unquantized<typename P::Real>{source, 1, p.m, depth}, a, scales, p.m, p.k, stream);
  }
  gemm(p, tactic, blas, workspace, stream, tf32);
}

}  // namespace pipeline
