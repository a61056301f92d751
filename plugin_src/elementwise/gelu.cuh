// GELU in place, after a library's matrix multiplication. Bound by memory: a thread moves 8 elements at once.
#pragma once

#include "common/device.cuh"

namespace pipeline {

template <int kWidth, class T>
__global__ void __launch_bounds__(256) gelu_kernel(T* data, int64_t count) {
  wait_for_inputs();
  const int64_t first = (blockIdx.x * int64_t(256) + threadIdx.x) * kWidth;
  if (first >= count) return;
  Vec<float, kWidth> values = load_floats<kWidth>(data + first);
#pragma unroll
  for (float& value : values.at) value = gelu<T>(value);
  store(data + first, convert<T>(values));
}

template <class T>
void gelu_in_place(T* data, int64_t count, cudaStream_t stream) {
  with_width<8>(count % 8 == 0 && aligned(16, data), [&](auto width) {
    enqueue(gelu_kernel<width.value, T>, {ceil_div(count, 256 * width.value), 256}, stream, data, count);
  });
}

}  // namespace pipeline
