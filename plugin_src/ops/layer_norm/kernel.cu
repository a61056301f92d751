// LayerNorm over the last axis, plus a residual if kAddsResidual, with the kernel in norm/layer_norm.cuh.
#include "norm/layer_norm.cuh"

void launch(const Call& call) {
  const LayerNorm<T, kChannels, kMerge> norm{call.x.as<T>(),  call.weight.as<T>(), call.bias.as<T>(),
                                             call.out.rows(), call.attrs.epsilon,  {call.attrs.width / 2}};
  norm.run<kAddsResidual>(call.out.as<T>(), nullptr, call.stream, call.residual.as<T>());
}
