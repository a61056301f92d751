// LayerNorm over rows of kChannels, with float32 statistics in two passes. With kMerge, each row is gathered from four
// tokens as patch_merging would. An 8-bit result has a scale for each row.
//
// A group of lanes holds a row in registers, so memory is read once and bounds the speed. Longer rows are read again.
#pragma once

#include "common/windows.cuh"

namespace pipeline {

template <class T, int kChannels, bool kMerge = false>
struct LayerNorm {
  static constexpr int kThreads = 128, kPart = kMerge ? kChannels / 4 : kChannels;

  const T *x, *weight, *bias;
  int64_t rows;
  float epsilon;
  MergeGrid grid;

  template <int kWidth>
  struct Layout {
    static constexpr int kVectors = kChannels / kWidth;
    static constexpr int kLanes = kVectors > 64 ? 32 : kVectors > 32 ? 16 : kVectors > 16 ? 8 : 4;
    static constexpr int kEach = ceil_div(kVectors, kLanes);
    static constexpr bool kHeld = kEach <= 16;
  };

  template <int kWidth, class Out>
  __device__ void normalize(Out* out, float* scales) const {
    using L = Layout<kWidth>;
    const int lane = threadIdx.x % L::kLanes;
    const int64_t own = blockIdx.x * int64_t(kThreads / L::kLanes) + threadIdx.x / L::kLanes, row = min(own, rows - 1);
    const T* from = x + (kMerge ? grid.first_row(row) : row) * kPart;
    const auto each = [&](auto body) {
#pragma unroll(L::kHeld ? L::kEach : 4)
      for (int i = 0; i < L::kEach; ++i) {
        const int column = (i * L::kLanes + lane) * kWidth;
        if (L::kVectors % L::kLanes == 0 || column < kChannels) body(L::kHeld ? i : 0, column);
      }
    };
    const auto read = [&](int column) {
      return load_floats<kWidth>(from + (kMerge ? grid.step(column / kPart) * kPart + column % kPart : column));
    };
    if (blockIdx.x == 0) {  // from every block, these would queue up at one slice of L2
      for (int column = threadIdx.x * 32; column < kChannels; column += kThreads * 32) {
        prefetch(weight + column);
        if (bias) prefetch(bias + column);
      }
    }
    wait_for_inputs();

    Vec<float, kWidth> held[L::kHeld ? L::kEach : 1];
    if constexpr (L::kHeld) each([&](int i, int column) { held[i] = read(column); });
    const auto values = [&](int i, int column) { return L::kHeld ? held[i] : read(column); };
    float sum = 0, squares = 0;
    each([&](int i, int column) {
      for (float value : values(i, column).at) sum += value;
    });
    const float mean = lanes_sum<L::kLanes>(sum) / kChannels;
    each([&](int i, int column) {
      for (float value : values(i, column).at) squares += (value - mean) * (value - mean);
    });
    const float factor = rsqrtf(lanes_sum<L::kLanes>(squares) / kChannels + epsilon);
    const auto normalized = [&](int i, int column) {
      auto result = values(i, column);
      const auto gain = load_floats<kWidth>(weight + column);
      const auto offset = bias ? load_floats<kWidth>(bias + column) : Vec<float, kWidth>{};
#pragma unroll
      for (int e = 0; e < kWidth; ++e) result[e] = (result[e] - mean) * factor * gain[e] + offset[e];
      return result;
    };
    out += row * kChannels;
    if constexpr (sizeof(Out) == 1) {
      RowScale<Out> scale;
      each([&](int i, int column) {
        for (float value : (held[i] = normalized(i, column)).at) scale.add(value);
      });
      scale.template finish<L::kLanes>();
      if (own >= rows) return;
      if (lane == 0) scales[row] = scale.value;
      each([&](int i, int column) { store(out + column, scale.quantize(L::kHeld ? held[i] : normalized(i, column))); });
    } else if (own < rows) {
      each([&](int i, int column) { store(out + column, convert<Out>(normalized(i, column))); });
    }
  }

  template <class Out>
  void run(Out* out, float* scales, cudaStream_t stream) const;
};

template <int kWidth, class Norm, class Out>
__global__ void __launch_bounds__(Norm::kThreads)
    layer_norm_kernel(const __grid_constant__ Norm norm, Out* out, float* scales) {
  norm.template normalize<kWidth>(out, scales);
}

template <class T, int kChannels, bool kMerge>
template <class Out>
void LayerNorm<T, kChannels, kMerge>::run(Out* out, float* scales, cudaStream_t stream) const {
  constexpr int kWide = kPart * sizeof(T) % 16 == 0 ? 16 / sizeof(T) : 1;
  with_width<kWide>(aligned(16, x, weight, bias, out), [&](auto width) {
    enqueue(layer_norm_kernel<width.value, LayerNorm, Out>,
            {ceil_div(rows, kThreads / Layout<width.value>::kLanes), kThreads}, stream, *this, out, scales);
  });
}

}  // namespace pipeline
