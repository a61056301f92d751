// out = x + fc2(gelu(fc1(LayerNorm(x)))), for rows of kChannels with kHidden in between. See common/half_block.cuh.
//
// Op by op in 8 bits on Hopper, each launch quantises what it writes: the norm by row, and fc1 by blocks of a row.
// With cuBLASLt the hidden rows are quantised in a pass of their own.
#include "common/half_block.cuh"
#if PIPELINE_HOPPER
#include "on_chip.cuh"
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
    auto product = layer<kWithGelu | kFeatures>(0, normed, row_scales, to, kHidden, kChannels);
    product.out_scales = hidden_scales;
    return product;
  }
  template <int kFeatures>
  auto fc2(const T* residual, T* to) const {
    return layer<kWithResidual | kFeatures>(1, hidden, hidden_scales, to, kChannels, kHidden, residual);
  }

  explicit Plan(const Call& call) : HalfBlock(call, call.inputs[0].rows() >= kChannels * kChannels / 10) {
    normed = reinterpret_cast<E*>(spare = workspace.take<T>(rows * kChannels));
    if (whole) return;
    blocks = kScaled && hopper_tiles(fc2<kPlain>(x, out), tactic);
    hidden = workspace.take<E>(rows * kHidden);
    if (kScaled)
      row_scales = workspace.take<float>(rows),
      hidden_scales = workspace.take<float>(round_up(rows, 4) * kHidden / kBlock);
    if (blocks) return;
    wide = workspace.take<T>(kScaled * rows * kHidden);
    scratch = workspace.take<char>(
        std::max(gemm_workspace(fc1<kPlain>(out), tactic), gemm_workspace(fc2<kPlain>(x, out), tactic)));
  }

  void run() const {
#if PIPELINE_HOPPER
    if constexpr (kOnChip && sizeof(E)) {
      if (whole) return run_on_chip<on_chip::Mlp<T, E, kChannels, kHidden>>(spare, ceil_div(rows, 64), rows);
    }
#endif
    const Blas& blas = call.created<Blas>();
    if constexpr (sizeof(E) > 1) {
      multiply(hidden, fc2<kPlain>(x, out), multiply(norm(), fc1<kPlain>(hidden), 4, scratch), scratch);
    } else if (blocks) {
      const int next = multiply(norm(), fc1<kBlocksOut>(hidden), 4, scratch);
      with_aligned(spare, [&](const T* from, T* to) {
        const auto second = fc2<kBlocksIn>(from, to);
        gemm(second, tactic_of(second, next), blas, scratch, call.stream);
      });
    } else {
      norm().run(normed, row_scales, call.stream);
      gemm_with_blas(fc1<kPlain>(wide), tactic, blas, scratch, call.stream);
      quantize_rows(Unquantized<T>{wide, 1, rows, kHidden}, hidden, hidden_scales, rows, kHidden, call.stream);
      gemm_with_blas(fc2<kPlain>(x, out), tactic, blas, scratch, call.stream);
    }
  }
};

int tactics(const Call& call) {
  const Plan<> plan(call);
  constexpr bool kScaled = sizeof(Q) == 1;
  const int tiles = hopper_tiles(plan.fc1<kScaled ? kBlocksOut : kPlain>(plan.hidden)) +
                    hopper_tiles(plan.fc2<kScaled ? kBlocksIn : kPlain>(nullptr, nullptr));
  return tiles ? 3 + tiles : 1;
}

size_t workspace_size(const Call& call) { return Plan<>(call).workspace.used; }

void launch(const Call& call) { Plan<>(call).run(); }
