// out[i] = f(in[i]...), in float32, with NumPy's broadcasting. Bound by memory: a thread moves 8 elements at once.
#pragma once

#include "common/device.cuh"

namespace pipeline {

// Maps an index in a contiguous tensor to an offset in each of N strided ones. Axes that run on in all are merged.
template <int N>
struct Strides {
  int rank = 0;
  Div64 sizes[kMaxRank];  // innermost first
  int64_t strides[N][kMaxRank] = {};

  void add_outer_axis(int64_t size, const int64_t (&steps)[N]) {
    if (size == 1) return;
    bool continues = rank > 0;
    for (int t = 0; t < N && continues; ++t)
      continues = steps[t] == strides[t][rank - 1] * int64_t(sizes[rank - 1].value);
    if (continues) {
      sizes[rank - 1] = sizes[rank - 1].value * size;
      return;
    }
    for (int t = 0; t < N; ++t) strides[t][rank] = steps[t];
    sizes[rank++] = size;
  }
  __device__ void offsets(uint64_t index, int64_t (&to)[N]) const {
#pragma unroll
    for (int t = 0; t < N; ++t) to[t] = 0;
    for (int axis = 0; axis < rank; ++axis) {
      const auto [outer, position] = axis + 1 < rank ? sizes[axis].divide(index) : Div64::Result{0, index};
#pragma unroll
      for (int t = 0; t < N; ++t) to[t] += position * strides[t][axis];
      index = outer;
    }
  }
};

// The strides of N tensors broadcast to `out`, leaving out the last `skip` axes of each.
template <int N>
Strides<N> broadcast(const Tensor* inputs, const Tensor& out, int skip = 0) {
  Strides<N> map;
  for (int back = skip + 1; back <= out.rank; ++back) {
    int64_t steps[N];
    for (int t = 0; t < N; ++t) {
      const Tensor& in = inputs[t];
      steps[t] = back <= in.rank && in.dim(-back) > 1 ? in.count(in.rank - back + 1, in.rank - skip) : 0;
    }
    map.add_outer_axis(out.dim(-back), steps);
  }
  return map;
}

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
