// out = activation(x * weight^T + bias) + residual. Inputs: x [..., K], residual, weight [N, K], bias, and in 8 bits
// the weight's scales, then the weight and bias of a LayerNorm that comes first if kChannels is not 0.
//
// In 8 bits, x goes through the workspace with a scale for each row. The LayerNorm quantises as it writes.
#include "common/gemm.cuh"
#include "common/layer_norm.cuh"

template <class E = Q>
struct Plan {
  const Call& call;
  Workspace workspace;
  Product<E, T, kGelu * kWithGelu | kResidual * kWithResidual> p;
  E* quantized;
  float* scales;
  void* scratch;

  explicit Plan(const Call& call) : call(call), workspace(call.workspace) {
    const Tensor *in = call.inputs, &out = call.outputs[0];
    p = {in[0].as<E>(), in[2].as<E>(), out.as<T>(),   out.rows(), out.dim(-1),
         in[2].dim(1),  in[3].as<T>(), in[1].as<T>(), true};
    if constexpr (sizeof(E) == 1) {
      p.a = quantized = workspace.take<E>(p.m * p.k);
      p.a_scales = scales = workspace.take<float>(p.m);
      p.b_scales = in[4].as<float>();
    }
    scratch = workspace.take<char>(gemm_workspace(p, call.tactic));
  }

  void run() const {
    const Tensor* in = call.inputs;
    if constexpr (sizeof(E) == 1 && kChannels > 0) {
      const LayerNorm<T, kChannels, kMerge> norm{in[0].as<T>(), in[5].as<T>(),      in[6].as<T>(),
                                                 p.m,           call.attrs.epsilon, {call.attrs.width / 2}};
      norm.run(quantized, scales, call.stream);
    } else if constexpr (sizeof(E) == 1) {
      return quantize_and_gemm(in[0].as<T>(), in[0].dim(-1), p, call.tactic, call.created<Blas>(), scratch,
                               call.stream);
    }
    gemm(p, call.tactic, call.created<Blas>(), scratch, call.stream, kTf32);
  }
};

std::shared_ptr<void> create() { return std::make_shared<Blas>(); }

int tactics(const Call& call) { return 1 + hopper_tiles(Plan<>(call).p); }

size_t workspace_size(const Call& call) { return Plan<>(call).workspace.used; }

void launch(const Call& call) { Plan<>(call).run(); }
