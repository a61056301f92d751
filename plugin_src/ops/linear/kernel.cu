// out = activation(x * weight^T + bias) + residual. Inputs: x [..., K], residual, weight [N, K], bias, in 8 bits the
// weight's scales, and then the weight and bias of a LayerNorm that comes first if kChannels is not 0.
//
// Rows that are normalised or quantised go through the workspace, unless they are few. The LayerNorm quantises as it
// writes.
#include "common/gemm.cuh"

template <class E = Q>
struct Plan {
  const Call& call;
  Workspace workspace;
  Product<E, T, kGelu * kWithGelu | kResidual * kWithResidual> p;
  void* scratch;

  explicit Plan(const Call& call) : call(call), workspace(call.workspace) {
    const Tensor *in = call.inputs, &out = call.outputs[0];
    p = {in[0].as<E>(), in[2].as<E>(), out.as<T>(),   out.rows(), out.dim(-1),
         in[2].dim(1),  in[3].as<T>(), in[1].as<T>(), true};
    if (sizeof(E) == 1 || kChannels) p.a = workspace.take<E>(p.m * p.k);
    if (sizeof(E) == 1) p.a_scales = workspace.take<float>(p.m), p.b_scales = in[4].as<float>();
    scratch = workspace.take<char>(gemm_workspace(p, call.tactic));
  }

  template <class Source>
  void multiply(const Source& source, int64_t depth) const {
    prepare_and_gemm(source, depth, p, call.tactic, call.created<Blas>(), scratch, call.stream, kTf32);
  }

  void run() const {
    const Tensor* in = call.inputs;
    if constexpr (sizeof(E) && kChannels) {
      using Norm = LayerNorm<T, kChannels, kMerge>;
      multiply(Norm{in[0].as<T>(), in[5].as<T>(), in[6].as<T>(), p.m, call.attrs.epsilon, {call.attrs.width / 2}},
               kChannels);
    } else {
      multiply(in[0].as<T>(), in[0].dim(-1));
    }
  }
};

std::shared_ptr<void> create() { return std::make_shared<Blas>(); }

int tactics(const Call& call) { return 1 + hopper_tiles(Plan<>(call).p); }

size_t workspace_size(const Call& call) { return Plan<>(call).workspace.used; }

void launch(const Call& call) { Plan<>(call).run(); }
