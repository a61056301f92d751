// A convolution on CUDA cores, straight from NCHW, for float32 and for groups that tensor cores cannot take. A block
// computes 64 pixels of 4 * kEach output channels, 16 of K at a time. The kernel is bound by sampling.
#pragma once

#include "conv/geometry.cuh"

template <int kEach>
__global__ void __launch_bounds__(256) simt_kernel(const __grid_constant__ Geometry g, const T* x, const T* filter,
                                                   Div32 slices, Div32 groups, Div32 group_channels) {
  constexpr int kDepth = 16, kOutputs = 4 * kEach;
  __shared__ float samples[kDepth][64];
  __shared__ __align__(16) float weights[kDepth][kOutputs];
  const auto [rest, slice] = slices.divide(blockIdx.x);
  const auto [tile, group] = groups.divide(rest);
  const int column = threadIdx.x % 64, quarter = threadIdx.x / 64, outputs = g.out_channels / g.groups;
  const int depth = group_channels.value * g.taps.value, shared_channels = g.channels / g.deformable_groups;
  const int64_t own = tile * int64_t(64) + column, pixel = min(own, g.pixels - 1), area = int64_t(g.height) * g.width;
  x += g.plane.quotient(pixel) * g.channels * area;
  filter += (int64_t(group) * outputs + slice * kOutputs) * depth;
  float acc[kEach] = {};
  Sample s;
  int sampled = -1;
  wait_for_inputs();

  // K runs over channels within a tap, so that one sample serves many steps.
  for (int first = 0; first < depth; first += kDepth) {
    for (int k = 4 * quarter; k < 4 * quarter + 4; ++k) {
      float value = 0;
      if (first + k < depth) {
        const auto [tap, inside] = group_channels.divide(first + k);
        const int channel = group * group_channels.value + inside, owner = channel / shared_channels;
        if (const int key = owner * g.taps.value + tap; key != sampled) s = g.sample(pixel, owner, tap), sampled = key;
        const T* from = x + channel * area + int64_t(s.y) * g.width + s.x;
#pragma unroll
        for (int c = 0; c < Geometry::kCorners; ++c) {
          if (s.inside >> c & 1) value += (kDeformable ? s.weights[c] : 1.f) * float(from[c / 2 * g.width + c % 2]);
        }
      }
      samples[k][column] = value;
    }
    for (int i = threadIdx.x; i < kDepth * kOutputs; i += 256) {
      const int k = i / kOutputs, o = i % kOutputs;
      const auto [tap, inside] = group_channels.divide(first + k);
      const bool real = first + k < depth && slice * kOutputs + o < outputs;
      weights[k][o] = real ? float(filter[int64_t(o) * depth + inside * g.taps.value + tap]) : 0.f;
    }
    __syncthreads();
#pragma unroll
    for (int k = 0; k < kDepth; ++k) {
      const auto row = load<kEach>(&weights[k][quarter * kEach]);
#pragma unroll
      for (int o = 0; o < kEach; ++o) acc[o] += row[o] * samples[k][column];
    }
    __syncthreads();
  }
#pragma unroll
  for (int o = 0; o < kEach; ++o) {
    const int inside = slice * kOutputs + quarter * kEach + o, channel = group * outputs + inside;
    if (own < g.pixels && inside < outputs)
      g.result(pixel)[channel * g.plane.value] = T(acc[o] + (g.bias ? float(g.bias[channel]) : 0.f));
  }
}

inline void run_simt(const Geometry& g, const T* x, const T* filter, cudaStream_t stream) {
  const int outputs = g.out_channels / g.groups;
  const auto start = [&](auto each) {
    const int slices = ceil_div(outputs, 4 * each.value);
    enqueue(simt_kernel<each.value>, {ceil_div(g.pixels, 64) * g.groups * slices, 256}, stream, g, x, filter,
            Div32(slices), Div32(g.groups), Div32(g.channels / g.groups));
  };
  outputs <= 8 ? start(Int<2>{}) : outputs <= 64 ? start(Int<16>{}) : start(Int<32>{});
}
