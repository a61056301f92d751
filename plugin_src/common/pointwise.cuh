// out[i] = f(in[i]...), in float32, with NumPy's broadcasting. Bound by memory: a thread moves 8 elements at once.
#pragma once

#include "common/strides.cuh"

namespace pipeline {

template <class In, int N>
struct Operands {
  const In* data[N];
};

template <int kWidth, class In, class Out, int N, class F>
__global__ void __launch_bounds__(256)
    pointwise_kernel(Operands<In, N> in, Out* out, int64_t count, const __grid_constant__ Strides<N> map, F f) {
  wait_for_inputs();
  const int64_t index = (blockIdx.x * int64_t(256) + threadIdx.x) * kWidth;
  if (index >= count) return;
  int64_t offsets[N];
  map.offsets(index, offsets);
  Vec<float, kWidth> values[N], results;
#pragma unroll
  for (int t = 0; t < N; ++t) {
    if (map.strides[t][0] != 0) {
      values[t] = load_floats<kWidth>(in.data[t] + offsets[t]);
    } else {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) values[t][i] = float(in.data[t][offsets[t]]);
    }
  }
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    if constexpr (N == 1) {
      results[i] = f(values[0][i]);
    } else {
      results[i] = f(values[0][i], values[1][i]);
    }
  }
  store(out + index, convert<Out>(results));
}

template <class In, class Out, int N, class F>
void pointwise(const Tensor* inputs, const Tensor& out, F f, cudaStream_t stream) {
  const Strides<N> map = broadcast<N>(inputs, out);
  Operands<In, N> in;
  bool wide = map.sizes[0].value % 8 == 0 && aligned(16, out.data);
  for (int t = 0; t < N; ++t) in.data[t] = inputs[t].as<In>(), wide &= aligned(16, in.data[t]);
  with_width<8>(wide, [&](auto width) {
    enqueue(pointwise_kernel<width.value, In, Out, N, F>, {ceil_div(out.count(), 256 * width.value), 256}, stream, in,
            out.as<Out>(), out.count(), map, f);
  });
}

template <class T>
struct Gelu {
  __device__ float operator()(float x) const { return gelu<T>(x); }
};

}  // namespace pipeline
