// conv2d, deformable_conv, and ONNX's Conv with one or two spatial axes.
#include "conv/dispatch.cuh"

size_t workspace_size(const Call& call) { return channels_last_count(input_images(call)) * sizeof(T); }

void launch(const Call& call) {
  if (call.out.count() == 0) return;
  const Geometry pointers{call.offset.as<T>(), call.mask.as<T>(), call.bias.as<T>(), call.out.as<T>(),
                          call.residual.as<T>()};
  convolve(call, pointers, kWritesLast ? Images::of_channels_last(call.out) : Images::of(call.out), call.filter.data,
           static_cast<T*>(call.workspace));
}
