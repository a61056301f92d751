// How the tensor-core convolution writes a tile. The accumulators go through shared memory, so that a warp writes
// neighbouring elements. With split-K, each block of the cluster finishes a share of the staged rows.
//
// A warp's accumulators are 32 outputs from `first_output` by Tile::kTiles x 8 pixels from `first_pixel`.
#pragma once

#include "arch/sm90/split_k.cuh"
#include "conv/geometry.cuh"
#include "elementwise/epilogue.cuh"

// The part of the result that a tile covers.
struct Patch {
  int64_t origin;  // its first pixel, counted over the whole batch
  int first_channel, outputs;
  int share;  // how many of the staged rows each block finishes
};

// A thread writes four neighbouring pixels of a channel.
template <class Tile, class Accumulators>
__device__ void write_channels_first(const Geometry& g, const Patch& patch, const Accumulators& acc, int first_output,
                                     int first_pixel, const SplitK<8>& splits, uint8_t* memory) {
  const int lane = threadIdx.x % 32;
  auto* staged = reinterpret_cast<float (*)[Tile::kOutPitch]>(memory);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    float* row = &staged[first_output + 8 * i + lane / 4][first_pixel + lane % 4 * 2];
#pragma unroll
    for (int j = 0; j < Tile::kTiles; ++j)
      store(row + 8 * j, Vec<float, 2>{acc[i / 2][4 * j + i % 2 * 2], acc[i / 2][4 * j + i % 2 * 2 + 1]});
  }
  constexpr int kAcross = Tile::kPixels / 4, kDown = 256 / kAcross;
  const int pixel = threadIdx.x % kAcross * 4;
  const bool together = g.plane.value % 4 == 0 && uintptr_t(g.out) % 8 == 0;
  T* to[4] = {};
#pragma unroll
  for (int e = 0; e < 4; ++e) {
    if (patch.origin + pixel + e < g.pixels && (e == 0 || !together)) to[e] = g.result(patch.origin + pixel + e);
  }
  splits.scatter(memory);
  if (threadIdx.x < kAcross * kDown) {
#pragma unroll 2
    for (int row = threadIdx.x / kAcross, output = splits.rank * patch.share + row;
         row < patch.share && output < patch.outputs; row += kDown, output += kDown) {
      const float bias = g.bias ? float(g.bias[patch.first_channel + output]) : 0.f;
      auto values = load<4>(&staged[output][pixel]);
      splits.reduce<Tile::kOutPitch>(values.at, patch.share, row, pixel);
      for (float& value : values.at) value += bias;
      const auto rounded = convert<T>(values);
      const int64_t offset = (patch.first_channel + output) * g.plane.value;
      if (together && to[0]) store_global(to[0] + offset, rounded);
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        if (!together && to[e]) to[e][offset] = rounded[e];
      }
    }
  }
}

// A thread writes four neighbouring channels of a pixel.
template <class Tile, class Accumulators>
__device__ void write_channels_last(const Geometry& g, const Patch& patch, const Accumulators& acc, int first_output,
                                    int first_pixel, const SplitK<8>& splits, uint8_t* memory) {
  const int lane = threadIdx.x % 32;
  auto* staged = reinterpret_cast<float (*)[Tile::kOutPitch]>(memory);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
#pragma unroll
    for (int j = 0; j < 2 * Tile::kTiles; ++j) {
      const int pixel = first_pixel + j / 2 * 8 + lane % 4 * 2 + j % 2;
      staged[pixel][first_output + 8 * i + lane / 4] = acc[i / 2][j / 2 * 4 + i % 2 * 2 + j % 2];
    }
  }
  constexpr int kAcross = Tile::kOutputs / 4, kDown = 256 / kAcross;
  const int output = threadIdx.x % kAcross * 4;
  const int channel = patch.first_channel + output, count = min(patch.outputs - output, 4);
  const bool together = g.out_channels / g.groups % 4 == 0 && (uintptr_t(g.out) | uintptr_t(g.residual)) % 8 == 0;
  float bias[4] = {};
#pragma unroll
  for (int e = 0; e < 4; ++e) {
    if (g.bias && e < count) bias[e] = float(g.bias[channel + e]);
  }
  splits.scatter(memory);
  if (count <= 0) return;
#pragma unroll 2
  for (int row = threadIdx.x / kAcross, pixel = splits.rank * patch.share + row;
       row < patch.share && patch.origin + pixel < g.pixels; row += kDown, pixel += kDown) {
    auto values = load<4>(&staged[pixel][output]);
    splits.reduce<Tile::kOutPitch>(values.at, patch.share, row, output);
#pragma unroll
    for (int e = 0; e < 4; ++e) values[e] += bias[e];
    const int64_t at = (patch.origin + pixel) * g.out_channels + channel;
    if (together) finish_and_store<Epilogue, kResidual>(values, g.residual, g.out, at);
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      if (!together && e < count)
        finish_and_store<Epilogue, kResidual>(Vec<float, 1>{values[e]}, g.residual, g.out, at + e);
    }
  }
}
