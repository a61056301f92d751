// out = residual + fc2(gelu(fc1(LayerNorm(x)))), for rows of kChannels with kHidden in between. It runs the fused
// kernel in transformer/sm90_mlp.cuh, or two GEMMs.
//
// Unfused in 8 bits on Hopper, each launch quantises what it writes: the norm by row, and fc1 by blocks of a row. With
// cuBLASLt the hidden rows are quantised in a pass of their own.
#include "transformer/half_block.cuh"
#if PIPELINE_HOPPER
#include "transformer/sm90_mlp.cuh"
#endif

template <class E = Q>
struct Plan : HalfBlock<Q> {
  bool blocks = false;
  E *normed = nullptr, *hidden = nullptr;
  T *spare, *wide = nullptr;
  float *row_scales = nullptr, *hidden_scales = nullptr;
  void* scratch = nullptr;

  template <int kFeatures, class Out>
  auto fc1(Out* to) const {
    auto p = problem<kWithGelu | kFirstFeatures | kFeatures>(first_layer, normed, row_scales, to, kHidden, kChannels);
    p.out_scales = hidden_scales;
    return p;
  }
  template <int kFeatures>
  auto fc2(const T* residual, T* to) const {
    return problem<kSecondFeatures | kFeatures>(second_layer, hidden, hidden_scales, to, kChannels, kHidden, residual);
  }

  Plan(const Call& call, HalfBlockTactic tactic)
      : HalfBlock(call, tactic, call.x.rows() >= kChannels * kChannels / 10) {
    normed = reinterpret_cast<E*>(spare = workspace.take<T>(rows * kChannels));
    if (runs_fused) return;
    blocks = kScaled && uses_sm90(fc1<kBlockScaledOut>(hidden), tactic.first) &&
             uses_sm90(fc2<kBlockScaledIn>(residual, out), tactic.second);
    hidden = workspace.take<E>(rows * kHidden);
    if (kScaled)
      row_scales = workspace.take<float>(rows),
      hidden_scales = workspace.take<float>(round_up(rows, 4) * kHidden / kBlock);
    if (blocks) return;
    wide = workspace.take<T>(kScaled * rows * kHidden);
    scratch = workspace.take<char>(std::max(gemm_workspace(fc1<kPlain>(out), tactic.first),
                                            gemm_workspace(fc2<kPlain>(residual, out), tactic.second)));
  }

  void run() const {
#if PIPELINE_HOPPER
    if constexpr (kFused && sizeof(E)) {
      if (runs_fused)
        return run_fused<fused::Mlp<T, E, kChannels, kHidden, kNormalizes, kResidual>>(spare, ceil_div(rows, 64), rows);
    }
#endif
    const Blas& blas = call.created<Blas>();
    if constexpr (sizeof(E) > 1) {
      multiply(input(), fc1<kPlain>(hidden), tactic.first, scratch);
      multiply(hidden, fc2<kPlain>(residual, out), tactic.second, scratch);
    } else if (blocks) {
      multiply(input(), fc1<kBlockScaledOut>(hidden), tactic.first, scratch);
      with_aligned(spare, [&](const T*, const T* added, T* to) {
        gemm(fc2<kBlockScaledIn>(added, to), tactic.second, blas, scratch, call.stream);
      });
    } else {
      prepare_rows(input(), kChannels, fc1<kPlain>(wide), call.stream);
      gemm_with_blas(fc1<kPlain>(wide), tactic.first, blas, scratch, call.stream);
      quantize_rows(Unquantized<T>{wide, 1, rows, kHidden}, hidden, hidden_scales, rows, kHidden, call.stream);
      gemm_with_blas(fc2<kPlain>(residual, out), tactic.second, blas, scratch, call.stream);
    }
  }
};

auto tactics(const Call& call) {
  const Plan<> plan(call, {});
  constexpr bool kScaled = sizeof(Q) == 1;
  return half_block_tactics(plan.fc1<kScaled ? kBlockScaledOut : kPlain>(plan.hidden),
                            plan.fc2<kScaled ? kBlockScaledIn : kPlain>(nullptr, nullptr));
}

size_t workspace_size(const Call& call) { return Plan<>(call, selected_tactic(call)).workspace.used; }

void launch(const Call& call) { Plan<>(call, selected_tactic(call)).run(); }
