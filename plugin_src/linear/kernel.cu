// out = activation(x * weight^T + bias) + residual. Inputs: x [..., K], residual, weight [N, K], bias.
//
// Tactic 1 is cuBLASLt, which runs everywhere. Those after it are the tiles of the Hopper kernel.
#include "common/blas.cuh"
#include "common/pointwise.cuh"
#include "common/product.cuh"
#if PIPELINE_HOPPER
#include "common/hopper_gemm.cuh"
#endif

using Linear = Product<T, T, kGelu, kResidual>;

static Linear describe(const Call& call) {
  const Tensor *in = call.inputs, &out = call.outputs[0];
  return {in[0].as<T>(), in[2].as<T>(), out.as<T>(),   out.rows(), out.dim(-1),
          in[0].dim(-1), in[3].as<T>(), in[1].as<T>(), true};
}

static int hopper_tiles(const Call& call) {
#if PIPELINE_HOPPER
  if (hopper::fits(describe(call))) return hopper::Tiles::kCount;
#endif
  return 0;
}

std::shared_ptr<void> create() { return std::make_shared<Blas>(); }

int tactics(const Call& call) { return 1 + hopper_tiles(call); }

size_t workspace_size(const Call& call) { return call.tactic != 1 && hopper_tiles(call) ? 0 : Blas::kWorkspace; }

void launch(const Call& call) {
  const Linear p = describe(call);
#if PIPELINE_HOPPER
  if (call.tactic != 1 && hopper_tiles(call) && aligned(16, p.a, p.b, p.out, p.residual)) {
    return hopper::Tiles::launch(p, call.tactic - 2, call.stream);
  }
#endif
  // cuBLASLt's GELU is the tanh form, within 5e-4 of the erf form: enough for 16 bits, but not for float32.
  constexpr bool kExactGelu = kGelu && sizeof(T) == 4;
  const BlasProduct<T> product{p.a, p.b, p.out, p.m, p.n, p.k, false, true, p.bias, p.residual, kGelu && !kExactGelu};
  call.created<Blas>().run(product, kTf32, workspace_size(call) ? call.workspace : nullptr, call.stream);
  if constexpr (kExactGelu) pointwise<T, T, 1>(call.outputs, call.outputs[0], Gelu<T>{}, call.stream);
}
