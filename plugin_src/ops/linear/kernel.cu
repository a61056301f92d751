// out = activation(x * weight^T + bias) + residual, for x [..., K] and weight [N, K], which has scales in 8 bits. If
// kChannels is not 0, a LayerNorm of x comes first. A generated `Epilogue` replaces the addition of the residual.
// gemm/dispatch.cuh chooses the kernel.
//
// Rows that are normalised or quantised go through the workspace, unless they are few. The LayerNorm quantises as it
// writes. With kFoldsInput or kFoldsResidual, a LayerNorm of kFoldedChannels is folded into the GEMM instead, and with
// kMoments a second result holds the moments of the first one's rows: see norm/moments.cuh.
#include "gemm/dispatch.cuh"

constexpr int kFeatures = (kGelu ? kWithGelu : 0) | (kResidual ? kWithResidual : 0) | (kChannels ? kNormalizedIn : 0) |
                          (kFoldsInput ? kFoldedIn : 0) | (kFoldsResidual ? kFoldedResidual : 0) |
                          (kMoments ? kWritesMoments : 0);

template <class E = Q>
struct Plan {
  const Call& call;
  GemmTactic tactic;
  Workspace workspace;
  GemmProblem<E, T, kFeatures, T, Epilogue, kFoldedChannels> p;
  void* scratch;

  Plan(const Call& call, GemmTactic tactic) : call(call), tactic(tactic), workspace(call.workspace) {
    p = {call.x.as<E>(),    call.weight.as<E>(),   call.out.as<T>(),
         call.out.rows(),   call.out.dim(-1),      call.weight.dim(1),
         call.bias.as<T>(), call.residual.as<T>(), true};
    if (sizeof(E) == 1 || kChannels) p.a = workspace.take<E>(p.m * p.k);
    if (sizeof(E) == 1) p.a_scales = workspace.take<float>(p.m), p.b_scales = call.scales.as<float>();
    p.norm = {call.moments.as<Moments>(), call.gain.as<T>(), call.attrs.epsilon};
    if (kMoments) p.out_moments = call.outputs[1].as<Moments>();
    scratch = workspace.take<char>(gemm_workspace(p, tactic));
  }

  template <class Source>
  void multiply(const Source& source, int64_t depth) const {
    prepare_and_gemm(source, depth, p, tactic, call.created<Blas>(), scratch, call.stream, kTf32);
  }

  // This is a template because `Call` has the norm's operands only if kChannels is not 0.
  template <class Operands>
  void run(const Operands& operands) const {
    if constexpr (kChannels > 0) {
      const Tensor &weight = operands.norm_weight, &bias = operands.norm_bias;
      LayerNorm<T, kChannels, kMerge> norm{call.x.as<T>(), weight.as<T>(), bias.as<T>(), p.m, call.attrs.epsilon};
      norm.grid = {call.attrs.width / 2};
      multiply(norm, kChannels);
    } else {
      multiply(call.x.as<T>(), call.x.dim(-1));
    }
  }
};

auto tactics(const Call& call) { return gemm_tactics(Plan<>(call, {}).p); }

size_t workspace_size(const Call& call) { return Plan<>(call, selected_tactic(call)).workspace.used; }

void launch(const Call& call) { Plan<>(call, selected_tactic(call)).run(call); }
