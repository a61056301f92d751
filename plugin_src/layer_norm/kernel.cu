// LayerNorm. Inputs: x, weight, bias.
#include "common/layer_norm.cuh"

void launch(const Call& call) {
  const Tensor *in = call.inputs, &out = call.outputs[0];
  const LayerNorm<T, kChannels, kMerge> norm{in[0].as<T>(), in[1].as<T>(),      in[2].as<T>(),
                                             out.rows(),    call.attrs.epsilon, {call.attrs.width / 2}};
  norm.run(out.as<T>(), nullptr, call.stream);
}
