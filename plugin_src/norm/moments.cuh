// The moments of rows, through which a LayerNorm between two GEMMs needs no launch of its own.
//
// The kernel that writes the rows also writes their sums and their sums of squares, in float32. A row has a slot for
// each 32 of its columns, so that any tiling can fill them: a tile puts its share into its first slot, and zeros into
// its others. The kernels that read the rows add the slots up. What the variance loses to cancellation is less than
// what the rows lose by being stored in 16 bits.
#pragma once

#include "common/device.cuh"

namespace pipeline {

constexpr int kSlotColumns = 32;

struct alignas(8) Moments {
  float sum = 0, squares = 0;

  __device__ void add(float value) { sum += value, squares = fmaf(value, value, squares); }

  // Adds up the moments of four neighbouring lanes, which then fill the first `slots` of `to`, if that is not null.
  __device__ void write(Moments* to, int slots) const {
    const Moments total{lanes_sum<4>(sum), lanes_sum<4>(squares)};
    for (int slot = threadIdx.x % 4; to && slot < slots; slot += 4) to[slot] = slot == 0 ? total : Moments{};
  }
};

// value * factor + offset has a mean of 0 and a variance of 1 along its row.
struct Standardizer {
  float factor = 1, offset = 0;
};

// One lane's share of the slots of a row, which four neighbouring lanes read together.
template <int kChannels>
struct RowMoments {
  static constexpr int kSlots = kChannels / kSlotColumns;
  Moments slots[kSlots / 4];

  __device__ void read(const Moments* all, int64_t row) {
#pragma unroll
    for (int i = 0; i < kSlots / 4; ++i) slots[i] = all[row * kSlots + 4 * i + threadIdx.x % 4];
  }
  __device__ Standardizer standardizer(float epsilon) const {
    Moments own;
#pragma unroll
    for (const Moments& slot : slots) own.sum += slot.sum, own.squares += slot.squares;
    const float mean = lanes_sum<4>(own.sum) * (1.f / kChannels);
    const float factor = rsqrtf(fmaxf(lanes_sum<4>(own.squares) * (1.f / kChannels) - mean * mean, 0.f) + epsilon);
    return {factor, -mean * factor};
  }
};

// A LayerNorm whose input has moments. `gain` is null if the layer that reads the result has it in its weights. The
// norm's bias is always a part of that layer's.
template <class T>
struct FoldedNorm {
  const Moments* moments = nullptr;
  const T* gain = nullptr;
  float epsilon = 0;
};

// Applies such a norm in a launch of its own, for a library that cannot. A warp takes a row.
template <int kWidth, int kChannels, class T>
__global__ void __launch_bounds__(128) standardize_kernel(FoldedNorm<T> norm, const T* x, T* out, int64_t rows) {
  const int64_t row = blockIdx.x * int64_t(4) + threadIdx.x / 32;
  wait_for_inputs();
  if (row >= rows) return;
  RowMoments<kChannels> moments;
  moments.read(norm.moments, row);
  const auto [factor, offset] = moments.standardizer(norm.epsilon);
#pragma unroll 4
  for (int column = threadIdx.x % 32 * kWidth; column < kChannels; column += 32 * kWidth) {
    auto values = load_floats<kWidth>(x + row * kChannels + column);
#pragma unroll
    for (int e = 0; e < kWidth; ++e)
      values[e] = fmaf(values[e], factor, offset) * (norm.gain ? float(norm.gain[column + e]) : 1.f);
    store_global(out + row * kChannels + column, convert<T>(values));
  }
}

template <int kChannels, class T>
void standardize(const FoldedNorm<T>& norm, const T* x, T* out, int64_t rows, cudaStream_t stream) {
  with_width<8>(aligned(16, x, out), [&](auto width) {
    enqueue(standardize_kernel<width.value, kChannels, T>, {ceil_div(rows, 4), 128}, stream, norm, x, out, rows);
  });
}

// Finds the moments of rows that another library has written. Four lanes take a slot.
template <int kWidth, class T>
__global__ void __launch_bounds__(256) moments_kernel(const T* x, Moments* moments, int64_t slots) {
  const int64_t slot = blockIdx.x * int64_t(64) + threadIdx.x / 4;
  const T* from = x + min(slot, slots - 1) * kSlotColumns + threadIdx.x % 4 * 8;
  Moments own;
  wait_for_inputs();
#pragma unroll
  for (int i = 0; i < 8; i += kWidth) {
    for (float value : load_floats<kWidth>(from + i).at) own.add(value);
  }
  own.write(slot < slots ? moments + slot : nullptr, 1);
}

template <class T>
void find_moments(const T* x, Moments* moments, int64_t elements, cudaStream_t stream) {
  const int64_t slots = elements / kSlotColumns;
  with_width<8>(aligned(16, x), [&](auto width) {
    enqueue(moments_kernel<width.value, T>, {ceil_div(slots, 64), 256}, stream, x, moments, slots);
  });
}

}  // namespace pipeline
