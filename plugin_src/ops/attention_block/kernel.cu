// out = x + projection(window_attention(qkv(LayerNorm(x)))) on a feature map [B, H * W, kChannels], with the padding,
// shift and partition as index maps. See common/half_block.cuh; the last input is the position bias.
#include "common/half_block.cuh"
#include "common/window_attention.cuh"
#if PIPELINE_HOPPER
#include "on_chip.cuh"
#endif

static Windows windows_of(const Call& call) {
  const Attrs& a = call.attrs;
  return Windows(call.inputs[0].dim(0), a.height, a.width, kWindow, a.shift_size);
}

template <class E = Q>
struct Plan : HalfBlock<Q> {
  static constexpr int kEnough = kChannels <= 128 ? 1 : kChannels <= 256 ? 40 : kChannels / (kScaled ? 8 : 5.5);
  E* operand;  // of either product
  T *mixed, *qkv = nullptr;
  float* scales = nullptr;
  void* scratch = nullptr;

  auto first() const { return layer<kPlain>(0, operand, scales, qkv, 3 * kChannels, kChannels); }
  auto second() const { return layer<kWithResidual>(1, operand, scales, out, kChannels, kChannels, x); }

  explicit Plan(const Call& call) : HalfBlock(call, windows_of(call).count >= kEnough) {
    operand = reinterpret_cast<E*>(mixed = workspace.take<T>(rows * kChannels));
    if (whole) return;
    qkv = workspace.take<T>(3 * rows * kChannels);
    if (kScaled) operand = workspace.take<E>(rows * kChannels), scales = workspace.take<float>(rows);
    scratch = workspace.take<char>(std::max(gemm_workspace(first(), tactic), gemm_workspace(second(), tactic)));
  }

  void run() const {
    const Windows windows = windows_of(call);
    const float* bias = in[11].as<float>();
#if PIPELINE_HOPPER
    if constexpr (kOnChip && sizeof(E)) {
      if (whole)
        return run_on_chip<on_chip::Attention<T, E, kChannels, kWindow>>(mixed, windows.count, windows, bias,
                                                                         call.attrs.scale);
    }
#endif
    const int next = multiply(norm(), first(), 4, scratch);
    // A token of the padding is zero after the norm, so its q, k and v are the bias.
    const WindowAttention<T, kWindow, kHeadDim, true> attention{
        qkv, in[4].as<T>(), bias, mixed, windows, kChannels / kHeadDim, call.attrs.scale};
    attention.run(true, call.stream);
    multiply(mixed, second(), next, scratch);
  }
};

int tactics(const Call& call) {
  const int tiles = hopper_tiles(Plan<>(call).second());
  return tiles ? 3 + 2 * tiles : 1;
}

size_t workspace_size(const Call& call) { return Plan<>(call).workspace.used; }

void launch(const Call& call) { Plan<>(call).run(); }
