// The norms that cosine attention divides q and k by. None is less than 1e-12, as in PyTorch's `normalize`.
#pragma once

#include "common/device.cuh"

namespace pipeline {

__device__ inline float inverse_norm(float sum_of_squares) {
  return rsqrtf(sum_of_squares < 1e-24f ? 1e-24f : sum_of_squares);
}

// Returns 1 / the L2 norm of a row. `piece(channel)` points at the 16 bytes that start at this channel.
template <class T, int kChannels, class Piece>
__device__ float inverse_norm(Piece piece) {
  constexpr int kWidth = 16 / sizeof(T);
  float sum = 0;
#pragma unroll
  for (int channel = 0; channel < kChannels; channel += kWidth) {
    for (float value : load_floats<kWidth>(piece(channel)).at) sum = fmaf(value, value, sum);
  }
  return inverse_norm(sum);
}

}  // namespace pipeline
