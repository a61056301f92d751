// LayerNorm over rows of kChannels, with float32 statistics in two passes. With kMerge, each row is gathered from four
// tokens as patch_merging would. An 8-bit result has a scale for each row.
//
// A group of lanes holds a row in registers, so memory is read once and bounds the speed. Longer rows are read again.
#pragma once

#include "layout/windows.cuh"

namespace pipeline {

template <class T, int kChannels_, bool kMerge = false>
struct LayerNorm {
  static constexpr int kChannels = kChannels_, kThreads = 128, kPart = kMerge ? kChannels / 4 : kChannels;

  const T *x, *weight, *bias;
  int64_t rows;
  float epsilon;
  MergeGrid grid;

  template <int kWidth>
  static constexpr int kLanesFor = kChannels > 64 * kWidth   ? 32
                                   : kChannels > 32 * kWidth ? 16
                                   : kChannels > 16 * kWidth ? 8
                                                             : 4;

  // kLanes lanes call `put(column, values)` for the vectors of a row. Returns the row's scale, if Out has 8 bits.
  template <int kWidth, int kLanes, class Out, class Put>
  __device__ float normalize(int64_t row, Put put) const {
    constexpr int kVectors = kChannels / kWidth, kEach = ceil_div(kVectors, kLanes);
    constexpr bool kHeld = kEach <= 16;
    const int lane = threadIdx.x % kLanes;
    const T* from = x + (kMerge ? grid.first_row(row) : row) * kPart;
    const auto each = [&](auto body) {
#pragma unroll(kHeld ? kEach : 4)
      for (int i = 0; i < kEach; ++i) {
        const int column = (i * kLanes + lane) * kWidth;
        if (kVectors % kLanes == 0 || column < kChannels) body(kHeld ? i : 0, column);
      }
    };
    const auto read = [&](int column) {
      return load_floats<kWidth>(from + (kMerge ? grid.step(column / kPart) * kPart + column % kPart : column));
    };
    Vec<float, kWidth> held[kHeld ? kEach : 1];
    if constexpr (kHeld) each([&](int i, int column) { held[i] = read(column); });
    const auto values = [&](int i, int column) { return kHeld ? held[i] : read(column); };
    float sum = 0, squares = 0;
    each([&](int i, int column) {
      for (float value : values(i, column).at) sum += value;
    });
    const float mean = lanes_sum<kLanes>(sum) / kChannels;
    each([&](int i, int column) {
      for (float value : values(i, column).at) squares += (value - mean) * (value - mean);
    });
    const float factor = rsqrtf(lanes_sum<kLanes>(squares) / kChannels + epsilon);
    const auto normalized = [&](int i, int column) {
      auto result = values(i, column);
      const auto gain = load_floats<kWidth>(weight + column);
      const auto offset = bias ? load_floats<kWidth>(bias + column) : Vec<float, kWidth>{};
#pragma unroll
      for (int e = 0; e < kWidth; ++e) result[e] = (result[e] - mean) * factor * gain[e] + offset[e];
      return result;
    };
    if constexpr (sizeof(Out) == 1) {
      RowScale<Out> scale;
      each([&](int i, int column) {
        for (float value : (held[i] = normalized(i, column)).at) scale.add(value);
      });
      scale.template finish<kLanes>();
      each([&](int i, int column) { put(column, scale.quantize(kHeld ? held[i] : normalized(i, column))); });
      return scale.value;
    } else {
      each([&](int i, int column) { put(column, convert<Out>(normalized(i, column))); });
      return 1;
    }
  }

  // A result that is not quantised can have a residual added.
  template <bool kResidual = false, class Out>
  void run(Out* out, float* scales, cudaStream_t stream, const T* residual = nullptr) const;
};

template <int kWidth, bool kResidual, class Norm, class Out, class T>
__global__ void __launch_bounds__(Norm::kThreads)
    layer_norm_kernel(const __grid_constant__ Norm norm, Out* out, float* scales, const T* residual) {
  constexpr int kChannels = Norm::kChannels, kLanes = Norm::template kLanesFor<kWidth>;
  if (blockIdx.x == 0) {  // from every block, these would queue up at one slice of L2
    for (int column = threadIdx.x * 32; column < kChannels; column += Norm::kThreads * 32) {
      prefetch(norm.weight + column);
      if (norm.bias) prefetch(norm.bias + column);
    }
  }
  wait_for_inputs();
  const int64_t row = blockIdx.x * int64_t(Norm::kThreads / kLanes) + threadIdx.x / kLanes;
  const bool inside = row < norm.rows;
  for (int column = threadIdx.x % kLanes * 16; kResidual && inside && column < kChannels; column += kLanes * 16)
    asm volatile("prefetch.global.L1 [%0];" ::"l"(residual + row * kChannels + column));
  const float scale =
      norm.template normalize<kWidth, kLanes, Out>(min(row, norm.rows - 1), [&](int column, Vec<Out, kWidth> values) {
        if constexpr (kResidual) {
          auto sums = load_floats<kWidth>(residual + min(row, norm.rows - 1) * kChannels + column);
#pragma unroll
          for (int e = 0; e < kWidth; ++e) sums[e] += float(values[e]);
          values = convert<Out>(sums);
        }
        if (inside) store_global(out + row * kChannels + column, values);
      });
  if (sizeof(Out) == 1 && inside && threadIdx.x % kLanes == 0) scales[row] = scale;
}

template <class T, int kChannels_, bool kMerge>
template <bool kResidual, class Out>
void LayerNorm<T, kChannels_, kMerge>::run(Out* out, float* scales, cudaStream_t stream, const T* residual) const {
  constexpr int kWide = kPart * sizeof(T) % 16 == 0 ? 16 / sizeof(T) : 1;
  with_width<kWide>(aligned(16, x, weight, bias, out, residual), [&](auto width) {
    enqueue(layer_norm_kernel<width.value, kResidual, LayerNorm, Out, T>,
            {ceil_div(rows, kThreads / kLanesFor<width.value>), kThreads}, stream, *this, out, scales, residual);
  });
}

}  // namespace pipeline
