// out = residual + projection(window_attention(qkv(LayerNorm(x)))) on a feature map [B, H * W, kChannels], with the
// padding, shift and partition as index maps. It runs the fused kernel in attention/sm90.cuh, or two GEMMs around that
// in attention/sm80.cuh.
#include "attention/sm80.cuh"
#include "transformer/half_block.cuh"
#if PIPELINE_HOPPER
#include "attention/sm90.cuh"
#endif

static Windows windows_of(const Call& call) {
  const Attrs& a = call.attrs;
  return Windows(call.x.dim(0), a.height, a.width, kWindow, a.shift_size);
}

template <class E = Q>
struct Plan : HalfBlock<Q> {
  static constexpr int kEnough = kChannels <= 128 ? 1 : kChannels <= 256 ? 40 : kChannels / (kScaled ? 8 : 5.5);
  E* operand;  // of either GEMM
  T *attended, *qkv = nullptr;
  float* scales = nullptr;
  void* scratch = nullptr;

  auto first() const { return problem<kPlain>(first_layer, operand, scales, qkv, 3 * kChannels, kChannels); }
  auto second() const {
    return problem<kSecondFeatures>(second_layer, operand, scales, out, kChannels, kChannels, residual);
  }

  Plan(const Call& call, HalfBlockTactic tactic) : HalfBlock(call, tactic, windows_of(call).count >= kEnough) {
    operand = reinterpret_cast<E*>(attended = workspace.take<T>(rows * kChannels));
    if (runs_fused) return;
    qkv = workspace.take<T>(3 * rows * kChannels);
    if (kScaled) operand = workspace.take<E>(rows * kChannels), scales = workspace.take<float>(rows);
    scratch =
        workspace.take<char>(std::max(gemm_workspace(first(), tactic.first), gemm_workspace(second(), tactic.second)));
  }

  void run() const {
    const Windows windows = windows_of(call);
    const float* bias = call.position_bias.as<float>();
#if PIPELINE_HOPPER
    if constexpr (kFused && sizeof(E)) {
      if (runs_fused)
        return run_fused<fused::Attention<T, E, kChannels, kWindow, kNormalizes, kResidual, kCosine, kMoments>>(
            attended, windows.count, windows, bias, call.attrs.scale, moments);
    }
#endif
    multiply(input(), first(), tactic.first, scratch);
    // A token of the padding is zero, so its q, k and v are the bias.
    const WindowAttention<T, kWindow, kHeadDim, true, kCosine> attention{
        qkv, call.first_bias.as<T>(), bias, attended, windows, kChannels / kHeadDim, call.attrs.scale};
    attention.run(/*simt=*/false, call.stream);
    multiply(attended, second(), tactic.second, scratch);
  }
};

auto tactics(const Call& call) {
  const Plan<> plan(call, {});
  return half_block_tactics(plan.first(), plan.second());
}

size_t workspace_size(const Call& call) { return Plan<>(call, selected_tactic(call)).workspace.used; }

void launch(const Call& call) { Plan<>(call, selected_tactic(call)).run(); }
