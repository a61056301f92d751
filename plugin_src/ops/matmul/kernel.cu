// out = alpha * op(x) * op(y), with NumPy's broadcasting of the leading axes. y has scales if it is a weight that was
// quantised at build time.
//
// Floating-point GEMMs go to cuBLASLt. In 8 bits, each operand is first made K-major and quantised, unless it is
// already, and gemm/dispatch.cuh chooses the kernel.
#include "gemm/dispatch.cuh"
#include "gemm/quantize.cuh"
#include "layout/copy.cuh"

// An operand as a stack of matrices that is either one matrix or one for each of the result's.
template <class In>
struct Stack {
  const Tensor& tensor;
  int64_t matrices, rows, k;
  bool transposed;  // stored as [k, rows]
  In* expanded = nullptr;
  Q* quantized = nullptr;
  float* scales = nullptr;

  Stack(const Tensor& tensor, bool transposed, const Tensor& out, Workspace& workspace)
      : tensor(tensor),
        matrices(tensor.count(0, tensor.rank - 2)),
        rows(tensor.dim(transposed ? -1 : -2)),
        k(tensor.dim(transposed ? -2 : -1)),
        transposed(transposed) {
    const int64_t all = out.count(0, out.rank - 2);
    if (matrices != 1 && matrices != all) matrices = all, expanded = workspace.take<In>(all * rows * k);
    if constexpr (sizeof(Q) == 1) {
      quantized = workspace.take<Q>(matrices * round_up(rows, 16) * round_up(k, 16));
      scales = workspace.take<float>(matrices * rows);
    }
  }

  const In* expand(const Tensor& out, cudaStream_t stream) const {
    if (matrices == tensor.count(0, tensor.rank - 2)) return tensor.as<In>();
    gather_rows(tensor.data, expanded, matrices, rows * k * sizeof(In), StridedRows{broadcast<1>(&tensor, out, 2)},
                stream);
    return expanded;
  }

  const Q* quantize(const Tensor& out, int64_t stored_rows, float fixed_scale, cudaStream_t stream) const {
    const In* data = expand(out, stream);
    if constexpr (std::is_same_v<In, Q>) {
      if (!transposed && rows == stored_rows && aligned(16, data, k)) return data;
    }
    quantize_rows(Unquantized<In>{data, matrices, rows, k, transposed, fixed_scale}, quantized, scales, stored_rows,
                  round_up(k, 16), stream);
    return quantized;
  }
};

template <class E = Q>
struct Plan {
  const Call& call;
  const Tensor& out;
  GemmTactic tactic;
  Workspace workspace;
  Stack<X> x;
  Stack<Y> y;
  GemmProblem<E, Out, kPlain, T> p{};
  void* scratch;

  Plan(const Call& call, GemmTactic tactic)
      : call(call),
        out(call.out),
        tactic(tactic),
        workspace(call.workspace),
        x(call.x, call.attrs.transpose_x, out, workspace),
        y(call.y, !call.attrs.transpose_y, out, workspace) {
    p.out = out.as<Out>(), p.alpha = call.attrs.alpha;
    p.m = out.dim(-2), p.n = out.dim(-1), p.k = sizeof(E) == 1 ? round_up(x.k, 16) : x.k;
    p.matrices = out.count(0, out.rank - 2), p.stacked_a = x.matrices > 1, p.stacked_b = y.matrices > 1;
    if (!p.stacked_b && (sizeof(E) == 1 || !x.transposed)) p.m *= p.matrices, p.matrices = 1, p.stacked_a = false;
    scratch = workspace.take<char>(sizeof(E) == 1 ? gemm_workspace(p, tactic) : Blas::kWorkspace);
  }

  void run() {
    const Attrs& a = call.attrs;
    if constexpr (sizeof(E) == 1) {
      p.a = x.quantize(out, x.rows, a.scale_x, call.stream), p.a_scales = a.scale_x ? nullptr : x.scales;
      if (call.y_scales) {
        p.b = call.y.as<E>(), p.b_scales = call.y_scales.as<float>(), p.constant_b = true;
      } else {
        p.b = y.quantize(out, p.b_rows(), a.scale_y, call.stream), p.b_scales = a.scale_y ? nullptr : y.scales;
      }
      gemm(p, tactic, call.created<Blas>(), scratch, call.stream);
    } else {
      BlasGemm<E> problem{
          x.expand(out, call.stream), y.expand(out, call.stream), p.out, p.m, p.n, p.k, x.transposed, !y.transposed};
      problem.alpha = p.alpha, problem.matrices = p.matrices, problem.candidate = tactic.candidate;
      problem.a_stride = p.stacked_a * p.m * p.k, problem.b_stride = p.stacked_b * p.n * p.k;
      call.created<Blas>().run(problem, kTf32, scratch, call.stream);
    }
  }
};

std::vector<GemmTactic> tactics(const Call& call) {
  if (sizeof(Q) == 1) return gemm_tactics(Plan<>(call, {}).p);
  std::vector<GemmTactic> all;
  for (int candidate = 1; candidate < Blas::kCandidates; ++candidate) all.push_back({/*cublaslt=*/true, candidate});
  return all;
}

size_t workspace_size(const Call& call) { return Plan<>(call, selected_tactic(call)).workspace.used; }

void launch(const Call& call) { Plan<>(call, selected_tactic(call)).run(); }
