// out = fc2(gelu(fc1(LayerNorm(x)))) + x, for rows of kChannels with kHidden in between.
// Inputs: x; the norm's weight and bias; then for each of fc1 and fc2 its weight, bias and, in 8 bits, scales.
//
// In 8 bits on Hopper, each launch quantises what it writes: the norm by row, and fc1 by blocks of a row.
// Elsewhere, and with tactic 1, the hidden rows are quantised in a pass of their own.
#include "common/gemm.cuh"
#include "common/layer_norm.cuh"
#include "common/quantize.cuh"

template <class E = Q>
struct Plan {
  static constexpr bool kScaled = sizeof(E) == 1;
  const Call& call;
  const Tensor* in;
  T* out;
  int64_t rows;
  Workspace workspace;
  bool blocks;
  E *normed = nullptr, *hidden = nullptr;
  T* wide = nullptr;  // the hidden rows before they are quantised or, with `blocks`, an aligned copy of x
  float *row_scales = nullptr, *hidden_scales = nullptr;
  void* scratch;

  template <int kFeatures, class Out>
  Product<E, Out, kWithGelu | kFeatures, T> fc1(Out* to) const {
    return {normed,        in[3].as<E>(), to,   rows,       kHidden,           kChannels,
            in[4].as<T>(), nullptr,       true, row_scales, in[5].as<float>(), hidden_scales};
  }
  template <int kFeatures>
  Product<E, T, kWithResidual | kFeatures> fc2(T* to, const T* residual) const {
    return {hidden,        in[6].as<E>(), to,   rows,          kChannels,        kHidden,
            in[7].as<T>(), residual,      true, hidden_scales, in[8].as<float>()};
  }

  explicit Plan(const Call& call)
      : call(call), in(call.inputs), out(call.outputs[0].as<T>()), rows(in[0].rows()), workspace(call.workspace) {
    blocks = kScaled && hopper_tiles(fc2<kPlain>(out, out), call.tactic);
    hidden = workspace.take<E>(rows * kHidden);
    if constexpr (kScaled) {
      row_scales = workspace.take<float>(rows), hidden_scales = workspace.take<float>(rows * kHidden / kBlock);
      wide = workspace.take<T>(rows * (blocks ? kChannels : kHidden));
    }
    normed = blocks ? reinterpret_cast<E*>(wide) : workspace.take<E>(rows * kChannels);
    const size_t first = gemm_workspace(fc1<kPlain>(out), call.tactic),
                 second = gemm_workspace(fc2<kPlain>(out, out), call.tactic);
    scratch = workspace.take<char>(blocks ? 0 : std::max(first, second));
  }

  void run() const {
    const T* x = in[0].as<T>();
    const auto multiply = [&](const auto& product) {
      gemm(product, call.tactic, call.created<Blas>(), scratch, call.stream);
    };
    const auto copy = [&](T* to, const T* from) {
      check(cudaMemcpyAsync(to, from, in[0].bytes(), cudaMemcpyDeviceToDevice, call.stream));
    };
    LayerNorm<T, kChannels>{x, in[1].as<T>(), in[2].as<T>(), rows, call.attrs.epsilon}.run(normed, row_scales,
                                                                                           call.stream);
    if constexpr (!kScaled) {
      multiply(fc1<kPlain>(hidden));
      multiply(fc2<kPlain>(out, x));
    } else if (blocks) {
      multiply(fc1<kBlocksOut>(hidden));
      if (aligned(16, x, out)) return multiply(fc2<kBlocksIn>(out, x));
      copy(wide, x);
      multiply(fc2<kBlocksIn>(wide, wide));
      copy(out, wide);
    } else {
      gemm_with_blas(fc1<kPlain>(wide), call.tactic, call.created<Blas>(), scratch, call.stream);
      quantize_rows(Unquantized<T>{wide, 1, rows, kHidden}, hidden, hidden_scales, rows, kHidden, call.stream);
      gemm_with_blas(fc2<kPlain>(out, x), call.tactic, call.created<Blas>(), scratch, call.stream);
    }
  }
};

std::shared_ptr<void> create() { return std::make_shared<Blas>(); }

int tactics(const Call& call) {
  const Plan<> plan(call);
  return 1 + (plan.kScaled ? hopper_tiles(plan.fc2<kBlocksIn>(nullptr, nullptr))
                           : hopper_tiles(plan.fc2<kPlain>(nullptr, nullptr)));
}

size_t workspace_size(const Call& call) { return Plan<>(call).workspace.used; }

void launch(const Call& call) { Plan<>(call).run(); }
