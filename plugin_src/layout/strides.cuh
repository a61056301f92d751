// Index arithmetic for strided and broadcast tensors.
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

// Returns the strides of N tensors broadcast to `out`, leaving out the last `skip` axes of each.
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

// Tells gather_rows where each row of a strided tensor is.
struct StridedRows {
  Strides<1> map;
  __device__ int64_t operator()(int64_t row) const {
    int64_t source[1];
    map.offsets(row, source);
    return source[0];
  }
};

}  // namespace pipeline
