// Finishes the result of a library's matrix multiplication in place. Bound by memory: a thread moves 8 elements at
// once.
#pragma once

#include "common/device.cuh"

namespace pipeline {

template <int kWidth, class Finish, class T>
__global__ void __launch_bounds__(256) in_place_kernel(T* data, const T* residual, int64_t count) {
  wait_for_inputs();
  const int64_t first = (blockIdx.x * int64_t(256) + threadIdx.x) * kWidth;
  if (first >= count) return;
  Vec<float, kWidth> values = load_floats<kWidth>(data + first), residuals{};
  if constexpr (Finish::kResidual) residuals = load_floats<kWidth>(residual + first);
#pragma unroll
  for (int i = 0; i < kWidth; ++i) values[i] = Finish::finish(values[i], residuals[i]);
  store(data + first, convert<T>(values));
}

// Replaces each value by `Finish::finish(value, residual)`. There is a residual only if Finish::kResidual.
template <class Finish, class T>
void finish_in_place(T* data, const T* residual, int64_t count, cudaStream_t stream) {
  with_width<8>(count % 8 == 0 && aligned(16, data, residual), [&](auto width) {
    enqueue(in_place_kernel<width.value, Finish, T>, {ceil_div(count, 256 * width.value), 256}, stream, data, residual,
            count);
  });
}

}  // namespace pipeline
